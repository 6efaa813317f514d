#include "text/prefix_space.h"

#include <nlohmann/json.hpp>

#include "text/formats.h"

namespace lockstep::text {
namespace {

bool has_type(const Json& step, const char* type) { return optional_field(step, "type") == type; }

Json metaspace_step(std::string_view mark, const char* scheme) {
  return {{"type", "Metaspace"}, {"replacement", mark}, {"prepend_scheme", scheme}, {"split", false}};
}

// ByteLevel puts a space before each piece that the steps before it have cut. So the one space before a text
// takes a step of its own, ahead of them.
void apply_to_sequence(bool wanted, Json& steps) {
  for (Json& step : steps) {
    if (!has_type(step, "ByteLevel") || flag_field(step, "add_prefix_space", true) == wanted) continue;
    step["add_prefix_space"] = false;
    if (wanted) steps.insert(steps.begin(), metaspace_step(" ", "always"));
    return;
  }
}

// Older conversions from SentencePiece mark spaces with normalizers. Unset for a file of any other kind.
std::optional<bool> normalizer_prepends_mark(const Json& normalizer) {
  const Json prepend = {{"type", "Prepend"}, {"prepend", kSpaceMark}};
  const Json replace = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", kSpaceMark}};
  const Json& steps = optional_field(normalizer, "normalizers");
  if (steps == Json::array({prepend, replace})) return true;
  if (steps == Json::array({replace}) || normalizer == replace) return false;
  return std::nullopt;
}

std::optional<bool> apply_to_marked_spaces(const Settings& settings, Json& root) {
  Json& step = root["pre_tokenizer"];
  const bool in_normalizer = step.is_null();
  std::optional<bool> present;
  if (in_normalizer) present = normalizer_prepends_mark(optional_field(root, "normalizer"));
  if (has_type(step, "Metaspace")) present = read_prepend_scheme(step) != PrependScheme::Never;
  if (!present) return std::nullopt;

  const bool wanted = settings.add_prefix_space.value_or(*present);
  const bool legacy = settings.legacy.value_or(true);
  // The normalizers already are the legacy way.
  if (wanted == *present && (in_normalizer ? legacy : !settings.legacy)) return std::nullopt;
  const char* scheme = !wanted ? "never" : legacy ? "always" : "first";
  if (in_normalizer) {
    step = metaspace_step(kSpaceMark, scheme);
    root.erase("normalizer");
  } else {
    step.erase("add_prefix_space");
    step["prepend_scheme"] = scheme;
  }
  return wanted;
}

}  // namespace

// A setting counts for the classes and steps where transformers 4 or 5 obeys it.
std::optional<bool> apply_prefix_space(const Settings& settings, Json& root) {
  const TokenizerClass stated = settings.tokenizer_class;
  const bool unstated = stated == TokenizerClass::Unstated;
  const bool byte_level_class = stated == TokenizerClass::Gpt2 || stated == TokenizerClass::GptNeoX;
  Json& step = root["pre_tokenizer"];
  if (has_type(step, "ByteLevel")) {
    if (settings.add_prefix_space || byte_level_class) {
      step["add_prefix_space"] = settings.add_prefix_space.value_or(false);
    }
  } else if (has_type(step, "Sequence")) {
    if (settings.add_prefix_space && (byte_level_class || unstated)) {
      apply_to_sequence(*settings.add_prefix_space, step.at("pretokenizers"));
    }
  } else if ((stated == TokenizerClass::Llama || unstated) && !settings.keeps_space_marks) {
    return apply_to_marked_spaces(settings, root);
  }
  return std::nullopt;
}

}  // namespace lockstep::text
