#include "checkpoint/checkpoint.h"

#include <sys/stat.h>

#include "checkpoint/checksum.h"
#include "core/error.h"

namespace lockstep {

std::filesystem::path tokenizer_folder_of(const Checkpoint& checkpoint) {
  const std::filesystem::path& adapter = checkpoint.adapter_folder;
  for (const char* name : {"tokenizer.json", "vocab.json", "tokenizer.model"}) {
    if (!adapter.empty() && std::filesystem::exists(adapter / name)) return adapter;
  }
  return checkpoint.folder;
}

std::string fingerprint_of(const Checkpoint& checkpoint, Coverage coverage) {
  return Checksum::of(checkpoint.config.dump() + fingerprint_files(checkpoint.files, coverage));
}

std::string files_stamp_of(const Checkpoint& checkpoint) {
  std::string facts = checkpoint.config.dump();
  for (const std::filesystem::path& path : checkpoint.files) {
    struct stat file{};
    if (::stat(path.c_str(), &file) != 0) fail_errno("examine", path.string());
    // Unlike the time of modification, that of the last change cannot be set back.
    facts += fmt::format("\n{} {} {} {}.{}", std::filesystem::absolute(path).string(), file.st_ino,
                         file.st_size, file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
  }
  return Checksum::of(facts);
}

DType stated_dtype(const JsonObject& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", ""));
  if (name == "bfloat16" || name == "bf16") return DType::BF16;
  return name == "float16" || name == "fp16" ? DType::F16 : DType::F32;
}

std::string usual_tokenizer(const JsonObject& config) {
  const bool neox = config.text("model_type") == "gpt_neox";
  const int64_t vocab = config.size("vocab_size");
  // Models pad these tokenizers' 50,277 and 50,257 ids by various amounts.
  if (vocab < (neox ? 50277 : 50257) || vocab > 51200) return "";
  return neox ? "EleutherAI/gpt-neox-20b" : "openai-community/gpt2";
}

}  // namespace lockstep
