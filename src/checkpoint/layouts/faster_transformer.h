#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

// An N-gpu folder that one of FasterTransformer's converters wrote for GPT-J, GPT-2 or GPT-NeoX. Without a
// config.ini it is GPT-J in fp32, with the sizes of `fallback`.
Checkpoint open_faster_transformer(const std::filesystem::path& folder,
                                   const std::optional<JsonObject>& fallback);

}  // namespace lockstep
