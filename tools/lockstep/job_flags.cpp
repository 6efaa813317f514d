#include "job_flags.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace lockstep {
namespace {

ProgressStyle progress_named(const std::string& name) {
  if (name == "bar") return ProgressStyle::Bar;
  if (name == "lines") return ProgressStyle::Lines;
  if (name == "none") return ProgressStyle::None;
  fail("expected bar, lines or none, found \"{}\"", excerpt(name));
}

void add_field_flags(Command& command, FieldDefaults& defaults, bool only_chat) {
  for (const Field& field : request_fields()) {
    if (field.only_chat != only_chat) continue;
    const auto set = [&defaults, &field](const std::string& text) { defaults.add(field, text); };
    if (field.form == FlagForm::Switch) {
      command.flag(flag_name(field.name), field.help, [set] { set("true"); });
    } else if (field.form == FlagForm::Texts) {
      command.option(flag_name(field.name), "TEXT", field.help, set, Command::Count::Many);
    } else {
      command.option(flag_name(field.name), field.form == FlagForm::Ids ? "IDS" : "VALUE", field.help, set);
    }
  }
}

void set_default_schema(const std::string& path, FieldDefaults& defaults) {
  constexpr int64_t kLargestFile = 16 << 20;
  const OrderedJson schema = parse_ordered_json(read_text_file(path, kLargestFile), path);
  // OpenAI's wrapper would pass for a schema that allows anything.
  const bool is_wrapped =
      schema.contains("schema") && !schema.contains("type") && !schema.contains("properties");
  defaults.add(field_named("structured_outputs"),
               json_line({{"json", is_wrapped ? schema["schema"] : schema}}));
}

}  // namespace

void add_request_flags(Command& command, JobOptions& job) {
  command.heading("Defaults for requests");
  add_field_flags(command, job.defaults, false);
  command.option("--json-schema", "FILE", "Answers must be JSON that is valid under this schema",
                 [&](const std::string& path) { set_default_schema(path, job.defaults); });
  command.heading("For chat requests");
  command.option("--chat-template", "FILE", "A Jinja template, in place of the model's",
                 [&](const std::string& path) { job.chat.template_source = read_chat_template_file(path); });
  add_field_flags(command, job.defaults, true);
}

void add_progress_flag(Command& command, ProgressStyle& style) {
  command.option("--progress", "bar|lines|none", "Default: a bar on a terminal, else lines",
                 [&](const std::string& name) { style = progress_named(name); });
}

}  // namespace lockstep
