#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

// A model comes with its tokenizer, if it has one. Config is all of that but the weights. Where the name
// is an adapter's, both fetch that instead.
enum class Fetch { Model, Config, Tokenizer, Adapter };

// An existing folder as it is. Otherwise a hub name: its folder in the Hugging Face cache, once
// huggingface_hub has put the needed files there. `revision` is a branch, tag or commit; empty for main.
std::filesystem::path resolve_model(const std::string& folder_or_hub_name, Fetch what,
                                    const std::string& revision = "");

// The commit, if the folder is a snapshot in the Hugging Face cache; otherwise empty.
std::string commit_of(const std::filesystem::path& folder);

}  // namespace lockstep
