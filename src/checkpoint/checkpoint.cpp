#include "checkpoint/checkpoint.h"

#include "checkpoint/checksum.h"

namespace lockstep {

std::string fingerprint_of(const Checkpoint& checkpoint, Coverage coverage) {
  return Checksum::of(checkpoint.config.dump() + fingerprint_files(checkpoint.files, coverage));
}

std::string usual_tokenizer(const JsonObject& config) {
  const bool neox = config.text("model_type") == "gpt_neox";
  const int64_t vocab = config.size("vocab_size");
  // Models pad these tokenizers' 50,277 and 50,257 ids by various amounts.
  if (vocab < (neox ? 50277 : 50257) || vocab > 51200) return "";
  return neox ? "EleutherAI/gpt-neox-20b" : "openai-community/gpt2";
}

}  // namespace lockstep
