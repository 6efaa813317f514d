#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

bool holds_weights(const std::filesystem::path& folder);  // Of its own, in any layout.
// The finished N-gpu folders in it, by rank count.
std::vector<std::filesystem::path> rank_folders(const std::filesystem::path& folder);

// Finds out which layout the folder has. Among several N-gpu folders, `preferred_ranks` is taken if it is
// there. `fallback` is a GPT-J config, for the layouts that may not record their own sizes.
Checkpoint open_checkpoint(const std::filesystem::path& folder, int preferred_ranks,
                           const std::optional<JsonObject>& fallback);

}  // namespace lockstep
