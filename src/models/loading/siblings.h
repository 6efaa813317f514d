#pragma once

#include "models/loading/stored_model.h"

// A folder may hold a model several times: as weights of its own, and in N-gpu folders. Since the rank count
// picks among these siblings, they must be one model.
namespace lockstep {

// What a sibling holds, or would hold once converted.
struct Sibling {
  const StoredModel& model;
  DType dtype;
  std::string quantization;  // As in Checkpoint.
  std::filesystem::path tokenizer_folder;
  std::string source;    // The original checkpoint's fingerprint, if known. Equal ones imply equal weights.
  bool has_zero_points;  // Which tells today's int4 from that of version 1 of the shards.
};

// Throws unless each N-gpu folder in `folder`, other than `target`, holds the same as `converted`.
void require_like_siblings(const Sibling& converted, const std::filesystem::path& folder,
                           const std::filesystem::path& target);

}  // namespace lockstep
