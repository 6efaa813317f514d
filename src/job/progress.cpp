#include "job/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "core/log.h"
#include "core/units.h"

namespace lockstep {

std::string describe_rates(int64_t prompt_tokens, int64_t generated_tokens, double seconds) {
  const auto rate = [&](int64_t tokens) { return seconds > 0 ? tokens / seconds : 0; };
  return fmt::format(
      "{:.0f} tokens/s{}", rate(prompt_tokens + generated_tokens),
      generated_tokens > 0 ? fmt::format(", {:.1f} of them generated", rate(generated_tokens)) : "");
}

Progress::Progress(ProgressStyle style, int64_t done_before, std::optional<int64_t> total, const char* unit)
    : style_(style),
      done_before_(done_before),
      total_(total),
      unit_(unit),
      start_(now_seconds()),
      last_shown_(start_) {
  if (style_ == ProgressStyle::Auto)
    style_ = isatty(STDERR_FILENO) ? ProgressStyle::Bar : ProgressStyle::Lines;
}

Progress::~Progress() {
  if (bar_drawn_) std::fputs("\r\033[K", stderr);
}

bool Progress::due() const {
  // Lines thin out as the job goes on, so that a night's log stays short.
  const double gap = style_ == ProgressStyle::Bar ? 0.2 : std::clamp((last_shown_ - start_) / 4, 2.0, 60.0);
  return style_ != ProgressStyle::None && now_seconds() - last_shown_ >= gap;
}

void Progress::show(int64_t done_now, int64_t prompt_tokens, int64_t generated_tokens) {
  last_shown_ = now_seconds();
  const double elapsed = last_shown_ - start_;
  const int64_t done = done_before_ + done_now;
  std::string text = fmt::format("{}{} {}, {}", done, total_ ? fmt::format("/{}", *total_) : "", unit_,
                                 describe_rates(prompt_tokens, generated_tokens, elapsed));
  if (total_ && done_now > 0)
    text += fmt::format(", {} left", format_duration(elapsed / done_now * (*total_ - done)));
  if (style_ == ProgressStyle::Lines) {
    log::info("{}", text);
    return;
  }
  if (total_) {
    constexpr int64_t kWidth = 20;
    const int64_t filled = std::min(kWidth, kWidth * done / std::max<int64_t>(*total_, 1));
    text = fmt::format("[{}{}] {}", std::string(filled, '#'), std::string(kWidth - filled, '.'), text);
  }
  // The cursor goes back to the start, so that a message overwrites the bar rather than trail it.
  std::fputs(fmt::format("\033[K{}\r", text).c_str(), stderr);
  bar_drawn_ = true;
}

}  // namespace lockstep
