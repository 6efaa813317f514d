#include "text/chat/chat_template.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"
#include "text/formats.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr int64_t kLongestTemplate = 1 << 20;

ChatTemplates templates_in_config(const Json& config) {
  const Json& stated = text::optional_field(config, "chat_template");
  if (stated.is_null()) return {};
  if (stated.is_string()) return {{"default", stated}};
  if (stated.is_object()) return stated;
  if (!stated.is_array())
    fail("expected a text or a list of named texts for chat_template; found {}", describe(stated));
  ChatTemplates templates;
  for (const Json& entry : stated)
    templates[text::string_field(entry, "name")] = text::string_field(entry, "template");
  return templates;
}

}  // namespace

std::string read_chat_template_file(const std::filesystem::path& path) {
  std::string source = read_text_file(path, kLongestTemplate);
  text::check_utf8(source, path.string());
  if (source.find_first_not_of(" \t\r\n") == std::string_view::npos)
    fail("{} is empty; expected a Jinja template", path.string());
  return source;
}

ChatTemplates read_chat_templates(const std::filesystem::path& folder) {
  ChatTemplates templates;
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (text::is_present(folder / file)) templates[name] = read_chat_template_file(folder / file);
  }
  // The second is an image processor's file. Mistral Small 3.1 has its template only there.
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    const std::filesystem::path config = folder / file;
    if (!templates.empty() || !text::is_present(config)) continue;
    text::naming_file(config,
                      [&] { templates = templates_in_config(read_json_file(config, text::kMaxFileBytes)); });
    std::erase_if(templates, [](const auto& entry) {
      return entry.second.empty() || (entry.first != "default" && entry.first != "tool_use");
    });
  }
  return templates;
}

}  // namespace lockstep
