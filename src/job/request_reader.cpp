#include "job/request_reader.h"

namespace lockstep {
namespace {

constexpr size_t kMostReady = 256;
constexpr size_t kMostReadyBytes = 4 << 20;
constexpr size_t kThreadsForChats = 3;

}  // namespace

RequestReader::RequestReader(JobInput& input, const RequestParser& parser, std::vector<bool> answered)
    : input_(input), parser_(parser), answered_(std::move(answered)) {
  const std::lock_guard lock(mutex_);
  start_thread();
}

RequestReader::~RequestReader() {
  input_.cancel();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void RequestReader::start_thread() {
  threads_.emplace_back([this] { read(); });
  ++running_;
}

RequestReader::Place* RequestReader::claim_next(std::optional<InputLine>& request) {
  const std::lock_guard turn(reading_);
  if (input_ended_) return nullptr;
  input_ended_ = true;  // It stays so if reading throws.
  do {
    request = input_.next();
    if (!request) return nullptr;
  } while (request->position < std::ssize(answered_) && answered_[request->position]);
  input_ended_ = false;

  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closing_ || (places_.size() < kMostReady && bytes_ < kMostReadyBytes); });
  if (closing_) return nullptr;
  bytes_ += request->line.text.size();
  return &places_.emplace_back(Place{request->line.text.size()});
}

void RequestReader::read() {
  std::exception_ptr failure;
  Place* place = nullptr;  // While its request is being parsed.
  try {
    for (std::optional<InputLine> request; (place = claim_next(request)) != nullptr; place = nullptr) {
      ParsedLine parsed = parser_.parse(request.value());
      const std::lock_guard lock(mutex_);
      while (parsed.label.reply && !closing_ && threads_.size() < kThreadsForChats) start_thread();
      place->parsed = std::move(parsed);
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  if (failure) failure_ = failure;
  if (place != nullptr) place->failed = true;
  --running_;
  changed_.notify_all();
}

std::optional<ParsedLine> RequestReader::take(double seconds) {
  if (taken_.empty() && !exhausted_) {
    std::unique_lock lock(mutex_);
    const auto has_next = [&] { return !places_.empty() && places_.front().parsed; };
    // The requests before a failure are delivered first.
    const auto has_failed = [&] { return failure_ && (places_.empty() || places_.front().failed); };
    if (seconds > 0) {
      changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                        [&] { return running_ == 0 || has_failed() || has_next(); });
    }
    for (; has_next(); places_.pop_front()) {
      bytes_ -= places_.front().line_bytes;
      taken_.push_back(std::move(places_.front().parsed.value()));
    }
    changed_.notify_all();
    if (taken_.empty() && has_failed()) std::rethrow_exception(failure_);
    exhausted_ = taken_.empty() && running_ == 0;
  }
  if (taken_.empty()) return std::nullopt;
  ParsedLine item = std::move(taken_.front());
  taken_.pop_front();
  return item;
}

}  // namespace lockstep
