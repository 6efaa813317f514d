#include "job/tally.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"

namespace lockstep {
namespace {

constexpr size_t kMostKinds = 12;
constexpr size_t kLongestKindName = 80;
constexpr size_t kLongestExample = 240;

// Messages go "line 3: <what is wrong>", and then give details after one of these marks.
std::string kind_of(std::string_view message) {
  if (message.starts_with("line "))
    message.remove_prefix(std::min(message.find(": "), message.size() - 2) + 2);
  for (const char* mark : {"; ", ": ", ", found "}) message = message.substr(0, message.find(mark));
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  std::string name;
  for (size_t i = 0; i < message.size() && name.size() < kLongestKindName; ++i) {
    if (i == 0 || !is_digit(message[i]) || !is_digit(message[i - 1]))
      name += is_digit(message[i]) ? 'N' : message[i];
  }
  return name;
}

}  // namespace

void Tally::add(int64_t place, const Outcome& outcome) {
  ++results;
  counts += outcome.counts;
  if (!outcome.failed()) return;
  ++errors;
  const auto find = [&](const std::string& name) {
    return std::ranges::find(error_kinds, name, &ErrorKind::name);
  };
  std::string name = kind_of(outcome.error);
  if (find(name) == error_kinds.end() && error_kinds.size() >= kMostKinds) name = "others";
  auto kind = find(name);
  if (kind == error_kinds.end()) kind = error_kinds.insert(kind, {std::move(name)});
  if (++kind->count == 1 || place < kind->example_place) {
    kind->example = shortened_error(outcome.error);
    kind->example_place = place;
  }
  std::ranges::sort(error_kinds, {},
                    [](const ErrorKind& each) { return std::pair(-each.count, each.example_place); });
}

std::vector<std::string> Tally::error_lines() const {
  std::vector<std::string> lines;
  lines.reserve(error_kinds.size());
  for (const ErrorKind& kind : error_kinds)
    lines.push_back(fmt::format("{} failed like {}", kind.count, kind.example));
  return lines;
}

void Tally::log() const {
  for (const std::string& line : error_lines()) log::warn("{}", line);
  std::vector<std::string> reasons;
  for (size_t i = 0; i < kFinishReasons.size(); ++i) {
    if (counts.finishes[i] > 0)
      reasons.push_back(fmt::format("{} {}", counts.finishes[i], kFinishReasons[i]));
  }
  if (reasons.empty()) return;
  log::info(
      "finish reasons: {}{}", fmt::format("{}", fmt::join(reasons, ", ")),
      counts.cut_off() > 0
          ? fmt::format("; {} answer(s) were cut off by max_tokens or the model's length", counts.cut_off())
          : "");
}

std::string shortened_error(const std::string& message) { return shortened(message, kLongestExample); }

}  // namespace lockstep
