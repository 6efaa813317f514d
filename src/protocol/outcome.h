#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/json.h"

namespace lockstep {

inline constexpr std::array<const char*, 3> kFinishReasons = {"stop", "length", "tool_calls"};

struct ResultCounts {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  std::array<int64_t, kFinishReasons.size()> finishes{};  // Choices that generated anything, by their reason.

  int64_t cut_off() const { return finishes[1]; }  // By max_tokens or the model's length.
  ResultCounts& operator+=(const ResultCounts& more);
};

// What a result adds to its job's log and summary.
struct Outcome {
  std::string error;  // An error record's message; otherwise empty.
  ResultCounts counts;

  bool failed() const { return !error.empty(); }
};

// Of a result of any release, bare or enveloped. What it lacks counts as nothing.
Outcome outcome_of(const OrderedJson& result);

}  // namespace lockstep
