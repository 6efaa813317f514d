#include "job/look_ahead.h"

#include <algorithm>

#include "core/resource_limits.h"
#include "core/units.h"
#include "job/packed_line.h"

namespace lockstep {
namespace {

using Size = LookAhead::Size;

// A window's size in bytes is this for each line, and no less than the next.
constexpr int64_t kOrdinaryLineBytes = 8 << 10;
constexpr int64_t kUsualWindowBytes = 256 << 20;
constexpr Size kLeastSurplus = {1024, 4 << 20};
// The memory plan leaves a tenth of the free memory, and the window takes about half of that at most.
constexpr int64_t kFreeMemoryDivisor = 20;

// Nothing waits longer than this for the window alone.
constexpr double kPatienceSeconds = 1;
// After that, a file's requests start early for up to this part of the tokens read, which bounds the waste.
constexpr int64_t kEarlyTokensDivisor = 20;
// A stream's writer is taken to be waiting for answers once it has been silent for this long for each line
// that waits, and one more. So a lone request is hardly delayed, and a hiccup does not split a large batch.
constexpr double kSilenceSecondsPerLine = 0.0005;

Size window_of(int64_t lines) {
  if (lines == 0) return {};
  const int64_t free = std::min(available_host_bytes(), reservable_bytes());
  return {lines,
          std::min(std::max(kUsualWindowBytes, lines * kOrdinaryLineBytes), free / kFreeMemoryDivisor)};
}

// The surplus lets many requests start at once, without the look ahead falling short.
Size with_surplus(const Size& size) {
  return {size.lines + std::max(size.lines / 8, kLeastSurplus.lines),
          size.bytes + std::max(size.bytes / 8, kLeastSurplus.bytes)};
}

}  // namespace

LookAhead::LookAhead(JobInput& input, const RequestParser& parser, std::vector<bool> answered, int replicas,
                     int64_t lines)
    : is_stream_(!input.digest()),
      least_(window_of(lines)),
      most_(with_surplus(least_)),
      began_at_(now_seconds()),
      reader_(input, parser, std::move(answered)),
      order_(replicas, 2 * most_.lines),
      thread_([this] { fill(); }) {}

LookAhead::~LookAhead() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

bool LookAhead::holds(const Size& size) const {
  return order_.lines() >= size.lines || order_.bytes() >= size.bytes;
}

void LookAhead::fill() {
  std::exception_ptr failure;
  try {
    while (!reader_.exhausted()) {
      const std::optional<ParsedLine> parsed = reader_.take(0.02);
      const Footprint footprint = parsed && least_.lines > 0 ? footprint_of(parsed->requests) : Footprint();
      std::string packed = parsed ? pack_line(*parsed) : "";
      std::unique_lock lock(mutex_);
      if (parsed) {
        order_.add(footprint, std::move(packed));
        last_added_at_ = now_seconds();
        is_stocked_ = is_stocked_ || holds(most_);
        if (order_.lines() == 1) changed_.notify_all();
      }
      changed_.wait(lock, [&] { return closing_ || !holds(most_); });
      if (closing_) return;
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  ended_ = true;
  changed_.notify_all();
}

bool LookAhead::may_start(bool idle) {
  is_stocked_ = is_stocked_ && holds(least_);
  if (!idle) held_since_.reset();
  if (order_.lines() == 0) return false;
  if (ended_ || is_stocked_) return true;
  const double now = now_seconds();
  if (!is_stream_) {
    return now - began_at_ > kPatienceSeconds &&
           order_.tokens_taken() * kEarlyTokensDivisor <= order_.tokens_added();
  }
  // A stream may never fill the window, so replicas that are at work get whatever it has.
  if (!idle) return true;
  if (!held_since_) held_since_ = now;
  return now - *held_since_ > kPatienceSeconds ||
         (now - last_added_at_ > kSilenceSecondsPerLine * (order_.lines() + 1) && !reader_.is_parsing());
}

std::vector<ParsedLine> LookAhead::take(int replica, bool idle) {
  std::unique_lock lock(mutex_);
  if (failure_ && idle && order_.lines() == 0) std::rethrow_exception(failure_);
  if (!may_start(idle)) return {};
  const std::vector<std::string> packed = order_.take(replica);
  if (order_.lines() == 0) held_since_.reset();
  lock.unlock();
  changed_.notify_all();
  std::vector<ParsedLine> lines;
  lines.reserve(packed.size());
  for (const std::string& line : packed) lines.push_back(unpack_line(line));
  return lines;
}

void LookAhead::wait_for_a_line(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [&] { return ended_ || order_.lines() > 0; });
}

bool LookAhead::exhausted() const {
  const std::lock_guard lock(mutex_);
  return ended_ && !failure_ && order_.lines() == 0;
}

}  // namespace lockstep
