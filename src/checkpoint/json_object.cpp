#include "checkpoint/json_object.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "checkpoint/folder.h"
#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

// Rewrites the bare words that Python's writer emits into transformers' form, which is valid JSON.
std::string wrap_special_floats(std::string_view text) {
  std::string wrapped;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text[0] == '\\' ? std::min<size_t>(2, text.size()) : 1;
    bool special = false;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (in_string || !text.starts_with(word)) continue;
      special = true;
      length = word.size();
    }
    if (text[0] == '"') in_string = !in_string;
    if (special) wrapped += R"({"__float__":")";
    wrapped += text.substr(0, length);
    if (special) wrapped += R"("})";
    text.remove_prefix(length);
  }
  return wrapped;
}

std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_float()) {  // Python writes 32.0 for a size that it got by dividing.
    const double number = value.get<double>();
    if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
    return static_cast<int64_t>(number);
  }
  if (!value.is_number_integer()) return std::nullopt;
  if (value.is_number_unsigned() && value.get<uint64_t>() > std::numeric_limits<int64_t>::max()) return {};
  return value.get<int64_t>();
}

std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.get<double>();
  const auto word = value.find("__float__");
  if (word != value.end() && *word == "Infinity") return std::numeric_limits<double>::infinity();
  return std::nullopt;
}

}  // namespace

JsonObject::JsonObject(std::shared_ptr<const Json> value, std::string origin, std::string path)
    : value_(std::move(value)), origin_(std::move(origin)), path_(std::move(path)) {}

JsonObject JsonObject::parse(std::string_view text, const std::string& origin) {
  return of(parse_json(wrap_special_floats(text), origin), origin);
}

JsonObject JsonObject::of(Json object, const std::string& origin) {
  if (!object.is_object()) fail("{}: expected a JSON object, found {}", origin, describe(object));
  return {std::make_shared<const Json>(std::move(object)), origin, ""};
}

JsonObject JsonObject::read(const std::filesystem::path& path, int64_t most_bytes) {
  require_file(path);
  return parse(without_bom(read_file(path, most_bytes), path.string()), path.string());
}

const Json* JsonObject::find(const std::string& key) const {
  const auto entry = value_->find(key);
  return entry == value_->end() || entry->is_null() ? nullptr : &*entry;
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) keys.push_back(entry.key());
  return keys;
}

bool JsonObject::has(const std::string& key) const { return find(key) != nullptr; }

bool JsonObject::has_null(const std::string& key) const { return value_->contains(key) && !has(key); }

bool JsonObject::has_text(const std::string& key) const { return has(key) && find(key)->is_string(); }

bool JsonObject::is_zero(const std::string& key) const { return has(key) && as_number(*find(key)) == 0; }

void JsonObject::refuse(const std::string& key, std::string_view expected) const {
  fail("{}: {}{} is {}; expected {}", origin_, path_, excerpt(key),
       value_->contains(key) ? describe(value_->at(key)) : "missing", expected);
}

int64_t JsonObject::integer(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                            int64_t most) const {
  const std::optional<int64_t> value = has(key) ? as_integer(*find(key)) : fallback;
  if (!value || *value < least || *value > most) {
    refuse(key, fmt::format("an integer from {} to {}", least, most));
  }
  return *value;
}

double JsonObject::positive(const std::string& key, std::optional<double> fallback) const {
  const std::optional<double> value = has(key) ? as_number(*find(key)) : fallback;
  if (!value || *value <= 0 || *value > std::numeric_limits<float>::max()) refuse(key, "a number above 0");
  return *value;
}

bool JsonObject::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!find(key)->is_boolean()) refuse(key, "true or false");
  return find(key)->get<bool>();
}

std::string JsonObject::text(const std::string& key, const std::optional<std::string>& fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has_text(key)) refuse(key, "a string");
  return find(key)->get<std::string>();
}

std::vector<int64_t> JsonObject::integers(const std::string& key) const {
  std::vector<int64_t> values;
  if (!has(key)) return values;
  if (find(key)->is_object()) refuse(key, "a list of integers");
  for (const Json& item : *find(key)) {
    const std::optional<int64_t> value = as_integer(item);
    if (!value) refuse(key, "a list of integers");
    values.push_back(*value);
  }
  return values;
}

std::vector<double> JsonObject::numbers(const std::string& key) const {
  std::vector<double> values;
  if (!has(key)) return values;
  if (!find(key)->is_array()) refuse(key, "a list of numbers");
  for (const Json& item : *find(key)) {
    const std::optional<double> value = as_number(item);
    if (!value) refuse(key, "a list of numbers");
    values.push_back(*value);
  }
  return values;
}

std::vector<std::string> JsonObject::texts(const std::string& key) const {
  std::vector<std::string> values;
  if (!has(key)) return values;
  if (!find(key)->is_array()) refuse(key, "a list of strings");
  for (const Json& item : *find(key)) {
    if (!item.is_string()) refuse(key, "a list of strings");
    values.push_back(item.get<std::string>());
  }
  return values;
}

JsonObject JsonObject::object(const std::string& key) const {
  std::string path = path_ + excerpt(key) + ".";
  if (!has(key)) return {std::make_shared<const Json>(Json::object()), origin_, std::move(path)};
  if (!find(key)->is_object()) refuse(key, "an object");
  return {std::shared_ptr<const Json>(value_, find(key)), origin_, std::move(path)};
}

JsonObject JsonObject::with(const std::string& key, Json value) const {
  auto copy = std::make_shared<Json>(*value_);
  (*copy)[key] = std::move(value);
  return {std::move(copy), origin_, path_};
}

JsonObject JsonObject::with_defaults(std::string_view defaults) const {
  auto merged = std::make_shared<Json>(Json::parse(defaults));
  merged->update(*value_);
  return {std::move(merged), origin_, path_};
}

std::string JsonObject::dump() const { return json_text(*value_); }

}  // namespace lockstep
