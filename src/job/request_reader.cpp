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

RequestReader::Slot* RequestReader::claim_next(std::optional<InputLine>& request) {
  const std::lock_guard turn(reading_);
  if (input_ended_) return nullptr;
  input_ended_ = true;  // It stays so if reading throws.
  do {
    request = input_.next();
    if (!request) return nullptr;
  } while (request->place < std::ssize(answered_) && answered_[request->place]);
  input_ended_ = false;

  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closing_ || (slots_.size() < kMostReady && bytes_ < kMostReadyBytes); });
  if (closing_) return nullptr;
  bytes_ += request->line.text.size();
  return &slots_.emplace_back(Slot{request->line.text.size()});
}

void RequestReader::read() {
  std::exception_ptr failure;
  Slot* slot = nullptr;  // While its request is being parsed.
  try {
    for (std::optional<InputLine> request; (slot = claim_next(request)) != nullptr; slot = nullptr) {
      ParsedLine parsed = parser_.parse(request.value());
      const std::lock_guard lock(mutex_);
      while (parsed.label.reply && !closing_ && threads_.size() < kThreadsForChats) start_thread();
      slot->parsed = std::move(parsed);
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  if (failure) failure_ = failure;
  if (slot != nullptr) slot->failed = true;
  --running_;
  changed_.notify_all();
}

bool RequestReader::is_parsing() {
  const std::lock_guard lock(mutex_);
  return !slots_.empty();
}

std::optional<ParsedLine> RequestReader::take(double seconds) {
  if (taken_.empty() && !exhausted_) {
    std::unique_lock lock(mutex_);
    const auto has_next = [&] { return !slots_.empty() && slots_.front().parsed; };
    // The requests before a failure are delivered first.
    const auto has_failed = [&] { return failure_ && (slots_.empty() || slots_.front().failed); };
    if (seconds > 0) {
      changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                        [&] { return running_ == 0 || has_failed() || has_next(); });
    }
    for (; has_next(); slots_.pop_front()) {
      bytes_ -= slots_.front().line_bytes;
      taken_.push_back(std::move(slots_.front().parsed.value()));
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
