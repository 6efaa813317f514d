#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/formats.h"
#include "text/prefix_space.h"
#include "text/stated_tokens.h"
#include "text/utf8.h"

namespace lockstep::text {
namespace {

// Steps can multiply a text's length, so their number and what they insert are bounded.
constexpr size_t kMaxSteps = 12;
constexpr size_t kMaxInsertedBytes = 8;

const std::string& inserted_text(const Json& step, const char* key) {
  const std::string& text = string_field(step, key);
  if (text.size() > kMaxInsertedBytes) {
    fail("\"{}\" has {} bytes in {}; the limit is {}", key, text.size(), describe(step), kMaxInsertedBytes);
  }
  return text;
}

const Json& list_field(const Json& object, const char* key) {
  const Json& value = optional_field(object, key);
  if (!value.is_array()) fail("expected a list for \"{}\"; found {}", key, describe(value));
  return value;
}

[[noreturn]] void unsupported(std::string_view part, std::string_view found, std::string_view supported) {
  fail("{} '{}' is not supported; expected {}", part, excerpt(found), supported);
}

// The steps of a normalizer, pre-tokenizer, post-processor or decoder, with each Sequence opened.
void collect_steps(const Json& node, const char* list_key, std::vector<const Json*>& steps) {
  if (node.is_null()) return;
  if (string_field(node, "type") == "Sequence") {
    for (const Json& child : list_field(node, list_key)) collect_steps(child, list_key, steps);
    return;
  }
  steps.push_back(&node);
  if (steps.size() > kMaxSteps) fail("\"{}\" has more steps than the limit of {}", list_key, kMaxSteps);
}

std::vector<const Json*> steps_of(const Json& root, const char* key, const char* list_key) {
  std::vector<const Json*> steps;
  collect_steps(optional_field(root, key), list_key, steps);
  return steps;
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("String") ? Pattern::literal(string_field(pattern, "String"))
                                    : Pattern::regex(string_field(pattern, "Regex"));
}

Normalizer replacing(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](std::string_view text) {
    return replace_all(text, pattern, content);
  };
}

Normalizer read_normalizer(const Json& step) {
  const std::string& type = string_field(step, "type");
  if (type == "NFC") return to_nfc;
  if (type == "Replace") return replacing(read_pattern(step), inserted_text(step, "content"));
  if (type != "Prepend") unsupported("the normalizer", type, "NFC, Prepend or Replace");
  return [prefix = inserted_text(step, "prepend")](std::string_view text) {
    return text.empty() ? std::string() : prefix + std::string(text);
  };
}

SplitBehavior read_behavior(const Json& step) {
  const std::string name = step.value("behavior", "Isolated");
  if (name == "Isolated") return SplitBehavior::Isolated;
  if (name == "Removed") return SplitBehavior::Removed;
  if (name == "MergedWithPrevious") return SplitBehavior::MergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::MergedWithNext;
  if (name == "Contiguous") return SplitBehavior::Contiguous;
  unsupported("the behavior", name, "Isolated, Removed, MergedWithPrevious, MergedWithNext or Contiguous");
}

PreTokenizer read_pre_tokenizer(const Json& step) {
  const std::string& type = string_field(step, "type");
  if (type == "ByteLevel") {
    return byte_level(flag_field(step, "add_prefix_space", true), flag_field(step, "use_regex", true));
  }
  if (type == "Metaspace") {
    return metaspace(inserted_text(step, "replacement"), read_prepend_scheme(step),
                     flag_field(step, "split", true));
  }
  if (type == "Split")
    return split_on(read_pattern(step), read_behavior(step), flag_field(step, "invert", false));
  if (type == "Digits") {
    const bool singly = flag_field(step, "individual_digits", false);
    return split_on(Pattern::regex(R"(\p{N})"), singly ? SplitBehavior::Isolated : SplitBehavior::Contiguous);
  }
  if (type == "Punctuation") return split_on(Pattern::regex(R"([!-/:-@\[-`{-~\p{P}])"), read_behavior(step));
  unsupported("the pre-tokenizer", type, "ByteLevel, Metaspace, Split, Digits or Punctuation");
}

void read_template(const Json& step, Pipeline& pipeline) {
  const std::string& type = string_field(step, "type");
  if (type == "ByteLevel") return;  // It changes only offsets.
  if (type != "TemplateProcessing")
    unsupported("the post-processor", type, "TemplateProcessing or ByteLevel");
  std::vector<int32_t> prefix;
  int texts = 0;
  for (const Json& item : list_field(step, "single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const Json& token = step.at("special_tokens").at(string_field(item.at("SpecialToken"), "id"));
    for (const Json& id : list_field(token, "ids")) {
      (texts == 0 ? prefix : pipeline.suffix).push_back(read_token_id(id));
    }
  }
  if (texts != 1) fail("the template holds the text {} times; expected once", texts);
  pipeline.prefix.insert(pipeline.prefix.begin(), prefix.begin(), prefix.end());
}

// Text is decoded a token at a time, so only decoders that can work in that way are taken.
std::vector<Normalizer> read_decoders(const Json& root, Pipeline& pipeline) {
  std::vector<const Json*> steps = steps_of(root, "decoder", "decoders");
  if (steps.empty()) {  // Then undo what the pre-tokenizer does to the spelling.
    for (const Json* step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
      if (step->at("type") == "ByteLevel" || step->at("type") == "Metaspace") steps.push_back(step);
    }
  }
  std::vector<Normalizer> decoders;
  bool fused = false;
  bool holds_bytes = false;  // From then on a token need not be UTF-8.
  for (const Json* step : steps) {
    const std::string& type = string_field(*step, "type");
    if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && step->at("content") == " " && step->at("start") == 1 &&
               step->at("stop") == 0) {
      pipeline.adds_leading_space = true;
    } else if (type == "ByteFallback" && !fused) {
      decoders.emplace_back(byte_fallback_bytes);
      holds_bytes = true;
    } else if (type == "ByteLevel" && !fused && !holds_bytes) {
      decoders.emplace_back(byte_level_bytes);
      holds_bytes = true;
    } else if (type == "Replace" && !fused && !holds_bytes) {
      decoders.push_back(replacing(read_pattern(*step), inserted_text(*step, "content")));
    } else if (type == "Metaspace" && !fused && !holds_bytes) {
      decoders.push_back(replacing(Pattern::literal(string_field(*step, "replacement")), " "));
      pipeline.adds_leading_space = read_prepend_scheme(*step) != PrependScheme::Never;
    } else {
      unsupported(
          "the decoder", type,
          "ByteLevel, Metaspace, or Replace, ByteFallback, Fuse and Strip of one space in that order");
    }
  }
  return decoders;
}

BpeOptions read_bpe_options(const Json& model) {
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "unnamed");
  if (type != "BPE") unsupported("the model", type, "BPE");
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = optional_field(model, key);
    const std::string shown = describe(value);
    if (!value.is_null() && value != 0 && shown != R"("")") unsupported(key, shown, "null");
  }
  BpeOptions options{.byte_fallback = flag_field(model, "byte_fallback", false),
                     .fuse_unknown = flag_field(model, "fuse_unk", false),
                     .ignore_merges = flag_field(model, "ignore_merges", false)};
  if (!optional_field(model, "unk_token").is_null()) options.unknown_token = string_field(model, "unk_token");
  return options;
}

MergeList read_merges(const Json& model) {
  MergeList merges;
  for (const Json& merge : list_field(model, "merges")) {
    if (merge.is_string()) {
      merges.push_back(parse_merge(merge.get_ref<const std::string&>()));
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      merges.emplace_back(merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>());
    } else {
      fail("expected a merge of two tokens; found {}", describe(merge));
    }
  }
  return merges;
}

// In transformers, GPT-NeoX's class always replaces the file's template by what add_bos_token and
// add_eos_token say. Llama's and Gemma's do so in version 4. The others keep the template regardless.
void resolve_template_flags(Settings& settings) {
  using enum TokenizerClass;
  const TokenizerClass used = settings.class_in_effect();
  for (std::optional<bool>* flag : {&settings.add_bos_token, &settings.add_eos_token}) {
    if (used == GptNeoX) *flag = flag->value_or(false);
    if (used == Gpt2 || used == Qwen2 || used == Other) flag->reset();
  }
}

}  // namespace

const Json& optional_field(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

bool flag_field(const Json& object, const char* key, bool fallback) {
  const Json& value = optional_field(object, key);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) fail("expected true or false for \"{}\"; found {}", key, describe(value));
  return value.get<bool>();
}

const std::string& string_field(const Json& object, const char* key) {
  const Json& value = optional_field(object, key);
  if (!value.is_string()) fail("expected text for \"{}\" in {}", key, describe(object));
  return value.get_ref<const std::string&>();
}

int32_t read_token_id(const Json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxTokens) {
    fail("expected a token id from 0 to {}; found {}", kMaxTokens - 1, describe(id));
  }
  return id.get<int32_t>();
}

Vocabulary read_vocabulary(const Json& ids_by_token) {
  if (!ids_by_token.is_object() || ids_by_token.empty()) {
    fail("expected a vocabulary that maps tokens to ids; found {}", describe(ids_by_token));
  }
  Vocabulary vocabulary(ids_by_token.size());
  for (const auto& [token, id] : ids_by_token.get_ref<const Json::object_t&>()) {
    vocabulary.emplace(token, read_token_id(id));
  }
  return vocabulary;
}

AddedToken read_added_token(const Json& token, int32_t id) {
  const bool special = flag_field(token, "special", false);
  return {.id = id,
          .content = string_field(token, "content"),
          .special = special,
          .normalized = flag_field(token, "normalized", !special),
          .single_word = flag_field(token, "single_word", false),
          .lstrip = flag_field(token, "lstrip", false),
          .rstrip = flag_field(token, "rstrip", false)};
}

PrependScheme read_prepend_scheme(const Json& step) {
  const std::string name = step.value("prepend_scheme", "always");
  if (name == "never" || !flag_field(step, "add_prefix_space", true)) return PrependScheme::Never;
  if (name == "first") return PrependScheme::First;
  if (name == "always") return PrependScheme::Always;
  unsupported("the prepend_scheme", name, "always, first or never");
}

// The file's "truncation" and "padding" are left out, as transformers does unless its caller asks for them.
Pipeline read_tokenizer_json(const std::filesystem::path& folder, Settings settings) {
  Json root = read_json_file(folder / "tokenizer.json", kMaxFileBytes);
  const Json& model = optional_field(root, "model");
  if (!model.is_object()) fail("expected an object for \"model\"; found {}", describe(model));
  const BpeOptions options = read_bpe_options(model);
  const std::optional<bool> leading_space = apply_prefix_space(settings, root);

  Pipeline pipeline;
  for (const Json& token : optional_field(root, "added_tokens")) {
    pipeline.added_tokens.push_back(read_added_token(token, read_token_id(optional_field(token, "id"))));
  }
  for (const Json* step : steps_of(root, "normalizer", "normalizers")) {
    pipeline.normalizers.push_back(read_normalizer(*step));
  }
  std::vector<PreTokenizer> pre_tokenizers;
  for (const Json* step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
    pre_tokenizers.push_back(read_pre_tokenizer(*step));
  }
  for (const Json* step : steps_of(root, "post_processor", "processors")) read_template(*step, pipeline);
  Vocabulary vocabulary = read_vocabulary(optional_field(model, "vocab"));
  resolve_template_flags(settings);
  add_stated_tokens(settings, vocabulary, pipeline);
  pipeline.use_bpe(std::move(vocabulary), read_merges(model), options, std::move(pre_tokenizers),
                   read_decoders(root, pipeline));
  if (leading_space) pipeline.adds_leading_space = *leading_space;
  return pipeline;
}

}  // namespace lockstep::text
