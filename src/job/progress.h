#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

enum class ProgressStyle { Auto, Bar, Lines, None };

// Shows how far a job is, on stderr.
class Progress {
 public:
  // `done_before` results are from an earlier run. A stream has no total.
  Progress(ProgressStyle style, int64_t done_before, std::optional<int64_t> total);
  Progress(const Progress&) = delete;
  ~Progress();

  bool due() const;
  void show(int64_t done_now, int64_t generated_tokens);

 private:
  ProgressStyle style_;
  int64_t done_before_;
  std::optional<int64_t> total_;
  double start_;
  double last_shown_;
  bool bar_drawn_ = false;
};

}  // namespace lockstep
