#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace lockstep {

// A model's Jinja sources, by name. Conversations with tools use "tool_use" if it is there, and others
// "default".
using ChatTemplates = std::map<std::string, std::string>;

// From the folder of a tokenizer; empty if it has none. Throws an Error for a file that is broken.
ChatTemplates read_chat_templates(const std::filesystem::path& folder);

// One template, as an editor saved it.
std::string read_chat_template_file(const std::filesystem::path& path);

}  // namespace lockstep
