#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

bool holds_weights(const std::filesystem::path& folder);  // In any layout, not counting N-gpu subfolders.
// Its subfolders such as "2-gpu" that hold a finished conversion for that many ranks, fewest ranks first.
std::vector<std::filesystem::path> rank_folders(const std::filesystem::path& folder);

// Finds out which layout the folder has. Among several N-gpu folders, `preferred_ranks` is taken if it is
// there. `fallback` is a GPT-J config, for the layouts that may not record their own sizes.
Checkpoint open_checkpoint(const std::filesystem::path& folder, int preferred_ranks,
                           const std::optional<JsonObject>& fallback);

}  // namespace lockstep
