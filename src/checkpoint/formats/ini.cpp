#include "checkpoint/formats/ini.h"

#include <ini.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <tuple>

#include "core/error.h"
#include "core/file.h"
#include "core/lines.h"
#include "core/parse.h"

namespace lockstep {
namespace {

constexpr size_t kSectionBytes = 49;  // inih keeps no more of a section's name.

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
  return result;
}

std::string section_name(std::string_view section) { return lower(trim(section.substr(0, kSectionBytes))); }

// Cleans a line for inih, the ini parser. Removes indentation, which inih would take for more of the value
// above; a trailing comment; and the quotes and commas that a spreadsheet's CSV export puts around a line.
std::string_view essentials(std::string_view line) {
  line = unquote(trim(line, " \t,"));
  bool in_quotes = false;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '"') in_quotes = !in_quotes;
    const bool after_blank = i == 0 || line[i - 1] == ' ' || line[i - 1] == '\t';
    if (!in_quotes && after_blank && (line[i] == '#' || line[i] == ';')) return line.substr(0, i);
  }
  return line;
}

// The state of inih's two callbacks: read_line() feeds it `lines`, and add_entry() collects what it parses.
struct Parser {
  std::vector<Line> lines;
  int lines_read = 0;
  std::vector<Ini::Entry> entries;

  static char* read_line(char* buffer, int size, void* self) {
    auto& parser = *static_cast<Parser*>(self);
    if (parser.lines_read == std::ssize(parser.lines)) return nullptr;
    buffer[parser.lines[parser.lines_read++].text.copy(buffer, size - 1)] = '\0';
    return buffer;
  }

  static int add_entry(void* self, const char* section, const char* key, const char* value) {
    auto& parser = *static_cast<Parser*>(self);
    parser.entries.push_back({section_name(section), lower(key), std::string(unquote(value)),
                              static_cast<int>(parser.lines[parser.lines_read - 1].number)});
    return 1;
  }
};

// Parses a number. `#` or `;` cannot be part of one, so here they begin a comment even with no blank before.
template <class Number>
std::optional<Number> number_in(std::string_view text) {
  text = trim(text.substr(0, text.find_first_of("#;")));
  if (text.starts_with('+')) text.remove_prefix(1);
  return parse_number<Number>(text);
}

}  // namespace

Ini::Ini(std::string_view content, std::string name) : name_(std::move(name)) {
  Parser parser;
  for (LineReader lines = lines_of(content, name_); const std::optional<Line> line = lines.next();) {
    const std::string_view text = essentials(line->text);
    if (text.size() > kMaxLineBytes)
      fail("{} line {} has {} bytes; the limit is {}", name_, line->number, text.size(), kMaxLineBytes);
    parser.lines.push_back({line->number, std::string(text)});
  }
  static std::once_flag configured;
  std::call_once(configured, [] {
    ini_max_line = kMaxLineBytes + 3;  // inih's default of 200 cuts paths short.
    ini_allow_multiline = false;
    ini_allow_inline_comments = false;
  });
  if (const int line = ini_parse_stream(Parser::read_line, &parser, Parser::add_entry, &parser); line > 0) {
    fail("{} line {}: expected key=value, [section] or a comment; found '{}'", name_,
         parser.lines[line - 1].number, excerpt(parser.lines[line - 1].text));
  }

  entries_ = std::move(parser.entries);
  std::sort(entries_.begin(), entries_.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.section, a.key, a.line) < std::tie(b.section, b.key, b.line);
  });
  for (size_t i = 1; i < entries_.size(); ++i) {
    const Entry& first = entries_[i - 1];
    const Entry& again = entries_[i];
    if (first.section == again.section && first.key == again.key && first.value != again.value) {
      fail("{}: [{}] {} is '{}' on line {} and '{}' on line {}; keep one", name_, excerpt(first.section),
           excerpt(first.key), excerpt(first.value), first.line, excerpt(again.value), again.line);
    }
  }
}

Ini Ini::read(const std::filesystem::path& path) { return {read_file(path, kMaxBytes), path.string()}; }

const Ini::Entry* Ini::find(std::string_view section, std::string_view key) const {
  const std::string wanted_section = section_name(section);
  const std::string wanted_key = lower(key);
  for (const Entry& entry : entries_) {
    if (entry.section == wanted_section && entry.key == wanted_key) return &entry;
  }
  return nullptr;
}

const Ini::Entry& Ini::require(std::string_view section, std::string_view key) const {
  const Entry* entry = find(section, key);
  if (entry == nullptr) fail("{}: [{}] {} is missing", name_, excerpt(section), key);
  return *entry;
}

std::vector<Ini::Entry> Ini::section(std::string_view name) const {
  const std::string wanted = section_name(name);
  std::vector<Entry> found = entries_;
  std::erase_if(found, [&](const Entry& entry) { return entry.section != wanted; });
  return found;
}

bool Ini::has_section(std::string_view name) const { return !section(name).empty(); }

bool Ini::has(std::string_view section, std::string_view key) const { return find(section, key) != nullptr; }

void Ini::reject(std::string_view section, std::string_view key, std::string_view expected) const {
  const Entry& entry = require(section, key);
  fail("{} line {}: [{}] {} is '{}'; expected {}", name_, entry.line, excerpt(section), key,
       excerpt(entry.value), expected);
}

std::string Ini::text(std::string_view section, std::string_view key,
                      std::optional<std::string> fallback) const {
  return fallback && !has(section, key) ? *fallback : require(section, key).value;
}

std::string Ini::keyword(std::string_view section, std::string_view key,
                         std::optional<std::string> fallback) const {
  return lower(text(section, key, std::move(fallback)));
}

int64_t Ini::integer(std::string_view section, std::string_view key, std::optional<int64_t> fallback) const {
  if (fallback && !has(section, key)) return *fallback;
  const auto value = number_in<int64_t>(require(section, key).value);
  if (!value) reject(section, key, "a whole number");
  return *value;
}

double Ini::number(std::string_view section, std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(section, key)) return *fallback;
  const auto value = number_in<double>(require(section, key).value);
  if (!value || !std::isfinite(*value)) reject(section, key, "a number such as 0.5");
  return *value;
}

bool Ini::boolean(std::string_view section, std::string_view key, std::optional<bool> fallback) const {
  if (fallback && !has(section, key)) return *fallback;
  const std::string value = keyword(section, key);
  if (value == "1" || value == "true" || value == "yes" || value == "on") return true;
  if (value == "0" || value == "false" || value == "no" || value == "off") return false;
  reject(section, key, "true or false (or 1 or 0)");
}

}  // namespace lockstep
