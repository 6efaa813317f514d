#pragma once

#include <vector>

#include "protocol/outcome.h"

namespace lockstep {

// Errors whose messages differ only in their numbers and details.
struct ErrorKind {
  std::string name;  // Such as "prompt has N tokens".
  int64_t count = 0;
  std::string example;  // The message with the lowest place.
  int64_t example_place = 0;
};

// For the log. The error record has all of it.
std::string shortened_error(const std::string& message);

// The sum of many results' outcomes, in bounded memory.
struct Tally {
  int64_t results = 0;
  int64_t errors = 0;
  ResultCounts counts;
  std::vector<ErrorKind> error_kinds;  // Commonest first.

  void add(int64_t place, const Outcome& outcome);
  std::vector<std::string> error_lines() const;  // One for each kind.
  // Logs the kinds of error, the finish reasons, and how many answers were cut off.
  void log() const;
};

}  // namespace lockstep
