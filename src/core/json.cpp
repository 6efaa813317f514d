#include "core/json.h"

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

// The parser does not recurse, but copying and printing a value do.
void check_depth(std::string_view text, std::string_view what) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxJsonDepth) {
      fail("{}: JSON is nested deeper than the limit of {} levels", what, kMaxJsonDepth);
    }
  }
}

// An ordered object for the parser to fill. Without the index, n keys would take n^2 steps, and a request may
// have a million.
template <class Key, class Value, class... Unused>
struct IndexedObject : nlohmann::ordered_map<Key, Value> {
  Value& operator[](const Key& key) {
    const auto [place, is_new] = places.try_emplace(key, this->size());
    if (is_new && this->size() == this->capacity()) grow();
    if (is_new) this->emplace_back(key, Value());
    return this->begin()[place->second].second;
  }
  // Left to itself the vector would copy each value, with all that is nested in it, since the keys are const.
  void grow() {
    nlohmann::ordered_map<Key, Value> larger;
    larger.reserve(2 * this->size() + 1);
    for (auto& [key, value] : *this) larger.emplace_back(key, std::move(value));
    this->swap(larger);
  }

  std::unordered_map<Key, size_t> places;
};

template <class Value>
Value parse(std::string_view text, std::string_view what) {
  check_depth(text, what);
  // The library would take it for the end, and drop the rest.
  if (const size_t zero = text.find('\0'); zero != text.npos) {
    fail("{}: not valid JSON: byte {} is a zero byte; expected UTF-8 text", what, zero + 1);
  }
  try {
    return Value::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = reason_of(error);  // It may end "; last read: '<any amount of input>'".
    fail("{}: not valid JSON: {}", what, reason.substr(0, std::min<size_t>(reason.find("; last read"), 200)));
  }
}

template <class Value>
std::string dump(const Value& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) { return parse<Json>(text, what); }

OrderedJson parse_ordered_json(std::string_view text, std::string_view what) {
  return parse<nlohmann::basic_json<IndexedObject>>(text, what);
}

Json read_json_file(const std::filesystem::path& path, int64_t max_bytes) {
  const std::string content = read_file(path, max_bytes);
  return parse_json(without_bom(content, path.string()), path.string());
}

std::string_view reason_of(const std::exception& error) {
  const std::string_view text = error.what();
  return text.substr(text.find(' ') + 1);
}

std::string json_text(const Json& value, int indent) { return dump(value, indent); }

std::string json_text(const OrderedJson& value, int indent) { return dump(value, indent); }

OrderedJson object_with_room(size_t keys) {
  OrderedJson object = OrderedJson::object();
  object.get_ref<OrderedJson::object_t&>().reserve(keys);
  return object;
}

std::string describe(const Json& value) { return excerpt(json_text(value)); }

std::string describe(const OrderedJson& value) { return excerpt(json_text(value)); }

// The library writes those spaces only in its form of many lines. No newline there is within a string.
std::string json_line(const OrderedJson& value) {
  std::string text = json_text(value, 0);
  for (size_t at = text.find(",\n"); at != text.npos; at = text.find(",\n", at)) text[++at] = ' ';
  std::erase(text, '\n');
  return text;
}

}  // namespace lockstep
