#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace lockstep {

// No size in a config or header may pass this, so that products of two stay far from overflow.
inline constexpr int64_t kMaxDimension = int64_t{1} << 24;
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxJsonBytes = 16'000'000;
// For what lists a checkpoint's tensors, of which a mixture of experts has hundreds of thousands.
inline constexpr int64_t kMaxListingBytes = 256'000'000;

// A JSON object from a checkpoint, with typed access. A null counts as absent. A key that is absent and has
// no fallback, or that has the wrong type or range, throws an Error that names the file and the key.
class JsonObject {
 public:
  // Also takes Python's Infinity and NaN, bare or as {"__float__": "Infinity"}.
  static JsonObject parse(std::string_view text, const std::string& origin);
  static JsonObject of(Json object, const std::string& origin);
  static JsonObject read(const std::filesystem::path& path, int64_t most_bytes = kMaxJsonBytes);

  const std::string& origin() const { return origin_; }
  std::vector<std::string> keys() const;
  bool has(const std::string& key) const;
  bool has_null(const std::string& key) const;
  bool has_text(const std::string& key) const;
  bool is_zero(const std::string& key) const;

  int64_t integer(const std::string& key, std::optional<int64_t> fallback, int64_t least, int64_t most) const;
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const {
    return integer(key, fallback, 1, kMaxDimension);
  }
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  // These four are empty if the key is absent. One integer counts as a list of one.
  std::vector<int64_t> integers(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  std::vector<std::string> texts(const std::string& key) const;
  JsonObject object(const std::string& key) const;

  // Throws "<origin>: <key> is <value>; expected <expected>".
  [[noreturn]] void refuse(const std::string& key, std::string_view expected) const;

  JsonObject with(const std::string& key, Json value) const;  // A copy in which the key holds that value.
  // A copy with those keys of `defaults`, a JSON object's text, that this lacks. A null stays.
  JsonObject with_defaults(std::string_view defaults) const;
  const Json& json() const { return *value_; }
  // Keys are sorted, so equal objects give equal text.
  std::string dump() const;

 private:
  JsonObject(std::shared_ptr<const Json> value, std::string origin, std::string path);
  const Json* find(const std::string& key) const;

  std::shared_ptr<const Json> value_;
  std::string origin_;
  std::string path_;  // Of the keys that lead here, each followed by a dot.
};

}  // namespace lockstep
