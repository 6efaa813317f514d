#pragma once

#include "checkpoint/checkpoint.h"

// config.json beside safetensors or torch.save files, single or with an index. The original state-spaces
// Mamba layout is the same, apart from its config keys and one tensor's name.
namespace lockstep {

TensorMap read_weight_file(const std::filesystem::path& path);  // By its extension, in either format.

// The weight file or index that would be read, if there is one.
std::optional<std::filesystem::path> find_hugging_face_weights(const std::filesystem::path& folder);

// `weights` itself or, if it is an index, all the files that it lists. Throws if one of those is missing.
std::vector<std::filesystem::path> hugging_face_weight_files(const std::filesystem::path& weights);

Checkpoint open_hugging_face(const std::filesystem::path& folder);
Checkpoint open_hugging_face_config(const std::filesystem::path& folder);  // With no files or tensors.

}  // namespace lockstep
