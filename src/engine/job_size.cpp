#include "engine/job_size.h"

#include <xxhash.h>

#include <utility>

#include "backend/step.h"

namespace lockstep {

int64_t JobSizer::shared_length(const Request& request) {
  const int64_t skippable =
      (request.decoding.prompt_logprobs ? request.first_scored : std::ssize(request.prompt)) - 1;
  int64_t shared = 0;
  uint64_t hash = 0;
  for (int64_t begin = 0; begin < skippable; begin += kPageTokens) {
    const int64_t count = std::min<int64_t>(kPageTokens, skippable - begin);
    hash = XXH3_64bits_withSeed(&request.prompt[begin], count * sizeof(int32_t), hash);
    if (std::exchange(prefixes_[hash % prefixes_.size()], hash) == hash) shared = begin + count;
  }
  return shared;
}

void JobSizer::add(const Request& request, int64_t output_tokens) {
  const Decoding& d = request.decoding;
  if (d.max_tokens == 0 && !d.prompt_logprobs) return;
  // The last token of a prompt that is only scored does not run.
  const int64_t length = std::ssize(request.prompt) - (d.max_tokens == 0 ? 1 : 0);
  const int64_t shared = shared_length(request);
  const int64_t outputs = d.sequences() * output_tokens;
  size_.sequences += d.sequences();
  size_.prefill_tokens += length - shared;
  size_.shared_tokens += shared;
  size_.output_tokens += outputs;
  size_.scored_tokens += d.prompt_logprobs ? std::ssize(request.prompt) - request.first_scored : 0;
  size_.longest_sequence = std::max(size_.longest_sequence, length + output_tokens);
  size_.longest_output = std::max(size_.longest_output, output_tokens);
  size_.prefill_pairs += 0.5 * (length - shared) * (length + shared);
  size_.decode_pairs += outputs * (length + 0.5 * output_tokens);
  size_.own_decode_pairs +=
      outputs * (static_cast<double>(length - shared) / d.sequences() + 0.5 * output_tokens);
}

}  // namespace lockstep
