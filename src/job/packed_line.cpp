#include "job/packed_line.h"

#include "core/wire.h"

namespace lockstep {

LOCKSTEP_WIRE_FIELDS(GrammarSpec, kind, source, compact_json, tools, call_form, several_calls, reasoning)
LOCKSTEP_WIRE_FIELDS(Decoding, max_tokens, min_tokens, n, temperature, top_k, top_p, min_p, seed,
                     repetition_penalty, presence_penalty, frequency_penalty, logit_bias,
                     no_repeat_ngram_size, bad_phrases, allowed_tokens, grammar, ignore_eos, stop_token_ids,
                     stop, include_stop, skip_special_tokens, beam_width, length_penalty, logprobs,
                     prompt_logprobs)
LOCKSTEP_WIRE_FIELDS(Request, prompt, decoding, first_scored)
LOCKSTEP_WIRE_FIELDS(ScoredToken, logprob, alternatives)
LOCKSTEP_WIRE_FIELDS(Completion, tokens, text, finish_reason, scores)
LOCKSTEP_WIRE_FIELDS(PromptLabel, length, tokens, text)
LOCKSTEP_WIRE_FIELDS(ReplyForm, reasoning, tool_use, tool_names, several_calls, constrained, continues)
LOCKSTEP_WIRE_FIELDS(Label, position, place, line, custom_id, metadata, enveloped, model, prompts,
                     continuations, logprobs, prompt_logprobs, echo, shows_prompt_ids, skips_special, reply,
                     open_ended, warning, error)
LOCKSTEP_WIRE_FIELDS(ParsedLine, label, requests)

std::string pack_line(const ParsedLine& parsed) {
  std::string packed = wire::pack(parsed);
  packed.shrink_to_fit();  // Tens of thousands may be kept.
  return packed;
}

ParsedLine unpack_line(std::string_view packed) { return wire::unpack<ParsedLine>(packed); }

}  // namespace lockstep
