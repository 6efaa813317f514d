#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep {

enum class ProgressStyle { Auto, Bar, Lines, None };

// Such as "900 tokens/s, 300.0 of them generated".
std::string describe_rates(int64_t prompt_tokens, int64_t generated_tokens, double seconds);

// Shows how far a job is, on stderr.
class Progress {
 public:
  // `done_before` results are from an earlier run. A stream has no total.
  Progress(ProgressStyle style, int64_t done_before, std::optional<int64_t> total,
           const char* unit = "requests");
  Progress(const Progress&) = delete;
  ~Progress();

  bool due() const;
  void show(int64_t done_now, int64_t prompt_tokens, int64_t generated_tokens);

 private:
  ProgressStyle style_;
  int64_t done_before_;
  std::optional<int64_t> total_;
  const char* unit_;
  double start_;
  double last_shown_;
  bool bar_drawn_ = false;
};

}  // namespace lockstep
