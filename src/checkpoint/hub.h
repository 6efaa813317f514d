#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

enum class Fetch { Model, Tokenizer };  // A model comes with its tokenizer, if it has one.

// An existing folder as it is. Otherwise a hub name: its folder in the Hugging Face cache, once
// huggingface_hub has put the needed files there. `revision` is a branch, tag or commit; empty for main.
std::filesystem::path resolve_model(const std::string& folder_or_hub_name, Fetch what,
                                    const std::string& revision = "");

}  // namespace lockstep
