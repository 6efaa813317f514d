#pragma once

#include "models/model_info.h"
#include "text/tokenizer.h"

namespace lockstep {

// Loads the tokenizer that --tokenizer `name` resolved to, from `folder`. Throws if there is none, or if it
// does not fit the model: in its size, or token by token against the model's own in `model_folder`.
std::unique_ptr<Tokenizer> load_given_tokenizer(const std::string& name, const std::filesystem::path& folder,
                                                const std::filesystem::path& model_folder,
                                                const ModelInfo& model);

}  // namespace lockstep
