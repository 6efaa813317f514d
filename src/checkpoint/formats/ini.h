#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// An ini file of FasterTransformer's: a run's settings, or a checkpoint's config.ini. Names ignore case.
// `;` and `#` begin a comment at the start of a line or after a blank, outside double quotes. Every Error
// names the file, and for a value its line, section, key and text.
class Ini {
 public:
  static constexpr int64_t kMaxBytes = 1 << 20;
  static constexpr int kMaxLineBytes = 8000;

  struct Entry {
    std::string section;  // In lower case, as is the key.
    std::string key;
    std::string value;
    int line = 0;
  };

  Ini(std::string_view content, std::string name);
  static Ini read(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  const std::vector<Entry>& entries() const { return entries_; }  // Sorted by section and key.
  std::vector<Entry> section(std::string_view name) const;
  bool has_section(std::string_view name) const;
  bool has(std::string_view section, std::string_view key) const;

  // A key without a fallback is required.
  std::string text(std::string_view section, std::string_view key,
                   std::optional<std::string> fallback = {}) const;
  std::string keyword(std::string_view section, std::string_view key,
                      std::optional<std::string> fallback = {}) const;  // The text in lower case.
  int64_t integer(std::string_view section, std::string_view key, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view section, std::string_view key, std::optional<double> fallback = {}) const;
  bool boolean(std::string_view section, std::string_view key, std::optional<bool> fallback = {}) const;

  // Throws "<file> line 3: [section] key is '<value>'; expected <expected>".
  [[noreturn]] void reject(std::string_view section, std::string_view key, std::string_view expected) const;

 private:
  const Entry* find(std::string_view section, std::string_view key) const;
  const Entry& require(std::string_view section, std::string_view key) const;

  std::string name_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep
