#include "job/request_reader.h"

namespace lockstep {
namespace {

constexpr size_t kMostReady = 256;
constexpr size_t kMostReadyBytes = 4 << 20;

}  // namespace

RequestReader::RequestReader(JobInput& input, const RequestParser& parser, std::vector<bool> answered)
    : input_(input), answered_(std::move(answered)), thread_([this, &parser] { read(parser); }) {}

RequestReader::~RequestReader() {
  input_.cancel();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void RequestReader::read(const RequestParser& parser) {
  std::exception_ptr failure;
  try {
    while (std::optional<InputLine> request = input_.next()) {
      if (request->position < std::ssize(answered_) && answered_[request->position]) continue;
      ParsedLine parsed = parser.parse(*request);
      std::unique_lock lock(mutex_);
      changed_.wait(
          lock, [&] { return closing_ || (ready_.size() < kMostReady && ready_bytes_ < kMostReadyBytes); });
      if (closing_) return;
      ready_bytes_ += request->line.text.size();
      ready_.push_back(std::move(parsed));
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  ended_ = true;
  changed_.notify_all();
}

std::optional<ParsedLine> RequestReader::take(double seconds) {
  if (taken_.empty() && !exhausted_) {
    std::unique_lock lock(mutex_);
    if (seconds > 0) {
      changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                        [&] { return ended_ || !ready_.empty(); });
    }
    taken_.swap(ready_);
    ready_bytes_ = 0;
    changed_.notify_all();
    if (taken_.empty() && failure_) std::rethrow_exception(failure_);
    exhausted_ = taken_.empty() && ended_;
  }
  if (taken_.empty()) return std::nullopt;
  ParsedLine item = std::move(taken_.front());
  taken_.pop_front();
  return item;
}

}  // namespace lockstep
