#pragma once

#include "checkpoint/checkpoint.h"

// A text model within one that also reads images. Lockstep takes it out, and treats it as if it had been
// saved alone.

namespace lockstep {

struct Wrapper {
  std::string_view model_type;
  std::string_view text_model_type;  // Unless text_config names one.
};
inline constexpr Wrapper kWrappers[] = {{"gemma3", "gemma3_text"},
                                        {"mistral3", "mistral"},
                                        {"qwen3_5", "qwen3_5_text"},
                                        {"qwen3_5_moe", "qwen3_5_moe_text"}};

// The text model's config. Any config that is not a wrapper's is returned as it is.
JsonObject text_config_of(const JsonObject& config);

// A tensor's name in the text model, or nothing if it belongs to the rest of a wrapper, or to a head that
// guesses further tokens.
std::optional<std::string> text_name_of(std::string name);

}  // namespace lockstep
