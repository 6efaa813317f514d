#pragma once

#include "models/model_info.h"
#include "text/tokenizer.h"

namespace lockstep {

// The tokenizer in `folder`, which the user called `name`. Throws if there is
// none, or if it would turn the model's ids into other text than they stand for.
std::unique_ptr<Tokenizer> load_given_tokenizer(const std::string& name, const std::filesystem::path& folder,
                                                const std::filesystem::path& model_folder,
                                                const ModelInfo& model);

}  // namespace lockstep
