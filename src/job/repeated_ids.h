#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/file.h"

namespace lockstep {

struct Repeats {
  int64_t count = 0;  // Requests whose id an earlier one has.
  std::string first;  // Such as: custom_id "a" is on lines 1 and 3.
};

// Finds the ids that occur more than once. Memory stays flat, because they are sorted in a temporary file.
class RepeatFinder {
 public:
  explicit RepeatFinder(std::filesystem::path temporary_folder) : folder_(std::move(temporary_folder)) {}

  void add(std::string_view custom_id, int64_t line);
  Repeats finish();

 private:
  struct Entry {
    uint64_t hash = 0;
    int64_t line = 0;
    std::array<char, 48> id{};  // For the message: its start, and then zeros.
    auto operator<=>(const Entry&) const = default;
  };

  std::filesystem::path folder_;
  std::vector<Entry> latest_;
  std::optional<File> file_;  // Runs of equal length, each sorted.
  int64_t runs_ = 0;
};

}  // namespace lockstep
