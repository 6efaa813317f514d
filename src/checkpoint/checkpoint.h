#pragma once

#include "checkpoint/folder.h"
#include "checkpoint/json_object.h"
#include "checkpoint/tensor.h"

namespace lockstep {

// A checkpoint in any layout, presented as Hugging Face would store it: its config keys, tensor names and
// shapes. Only Lockstep's own shards differ, as `holds_segments` says.
struct Checkpoint {
  JsonObject config;
  TensorMap tensors;
  std::filesystem::path folder;
  std::vector<std::filesystem::path> files;  // Their content stands for the weights in a fingerprint.
  std::string default_tokenizer;             // A hub name, for a layout that ships none.
  std::string
      source;  // Of shards that record it: the fingerprint of the checkpoint that they were made from.
  // Fused tensors are already taken apart, and each segment is a matrix [outputs, inputs].
  bool holds_segments = false;
  std::filesystem::path adapter_folder;  // Empty unless an adapter is merged into it.
  // For people: "none", the --quantize of a conversion, or the name of a published format, such as "awq".
  std::string quantization = "none";
};

// An adapter's own tokenizer wins, since fine-tuning may add tokens or a chat template.
std::filesystem::path tokenizer_folder_of(const Checkpoint& checkpoint);

// Changes when the config or the weights do, but not when the folder moves.
std::string fingerprint_of(const Checkpoint& checkpoint, Coverage coverage);

// Changes when the config does, or a file is written, replaced or moved. It reads none of them.
std::string files_stamp_of(const Checkpoint& checkpoint);

DType stated_dtype(const JsonObject& config);  // fp32 if it states none.

// The hub name of the tokenizer that a GPT-J, GPT-2 or GPT-NeoX with this vocabulary uses; empty if none
// fits.
std::string usual_tokenizer(const JsonObject& config);

}  // namespace lockstep
