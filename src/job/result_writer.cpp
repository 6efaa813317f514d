#include "job/result_writer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/resource_limits.h"

namespace lockstep {
namespace {

constexpr double kSyncSeconds = 1;
constexpr double kRecordWorkSeconds = 5;
constexpr int64_t kErrorsShown = 5;
// If this many requests that start first all fail, the rest would too. They need not be the input's first,
// which grouping may spread over the whole job.
constexpr int64_t kHopelessStart = 100;
constexpr int64_t kMostBytesInMemory = 1 << 20;

}  // namespace

ResultWriter::ResultWriter(ResultFile& output, PendingResults pending, ResultFormat format, const Tally& kept)
    : output_(output),
      format_(std::move(format)),
      tally_(kept),
      saved_(kept.results),
      kept_errors_(kept.errors),
      is_first_attempt_(kept.results == 0),
      next_place_(kept.results - pending.count()),
      pending_(std::move(pending)),
      thread_([this] { work(); }) {}

ResultWriter::~ResultWriter() { close(); }

void ResultWriter::note_start(int64_t place) {
  if (started_++ < kHopelessStart) added_.started.push_back(place);
  if (last_started_ && place != *last_started_ + 1) starts_out_of_order_ = true;
  last_started_ = place;
}

void ResultWriter::add(Label label, std::vector<Result> results) {
  added_.results.emplace_back(std::move(label), std::move(results));
}

void ResultWriter::add(ResultLine line) { added_.lines.push_back(std::move(line)); }

void ResultWriter::submit(const Work& work) {
  const std::lock_guard lock(mutex_);
  work_ = work;
  if (failure_) std::rethrow_exception(failure_);
  if (added_.results.empty() && added_.lines.empty()) return;
  backlog_ += std::ssize(added_.results) + std::ssize(added_.lines);
  submitted_.push_back(std::exchange(added_, {}));
  changed_.notify_all();
}

void ResultWriter::close() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    submitted_.push_back(std::exchange(added_, {}));
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ResultWriter::finish() {
  close();
  if (failure_) std::rethrow_exception(failure_);
  if (!stopping_ && (!unwritten_.empty() || pending_.count() > 0))
    fail("internal error: request {} has no result", next_place_);
}

int64_t ResultWriter::stop() {
  // A pipe whose reader has stopped would hold the thread for ever.
  const std::chrono::duration<double> patience(output_.resumable() ? 10 : 0.2);
  std::unique_lock lock(mutex_);
  stopping_ = true;
  closing_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, patience, [&] { return ended_; });
  if (failure_) std::rethrow_exception(failure_);
  return saved_;
}

Tally ResultWriter::tally() const {
  const std::lock_guard lock(mutex_);
  return tally_;
}

ResultCounts ResultWriter::counts() const {
  const std::lock_guard lock(mutex_);
  return tally_.counts;
}

int64_t ResultWriter::backlog() const {
  const std::lock_guard lock(mutex_);
  return backlog_;
}

void ResultWriter::work() {
  std::exception_ptr failure;
  try {
    double next_save = now_seconds() + kSyncSeconds;
    for (bool last = false; !last;) {
      std::vector<Inbox> inboxes;
      {
        std::unique_lock lock(mutex_);
        changed_.wait_for(lock, std::chrono::duration<double>(next_save - now_seconds()),
                          [&] { return closing_ || !submitted_.empty(); });
        inboxes.swap(submitted_);
        backlog_ = 0;
        last = closing_;
      }
      for (Inbox& inbox : inboxes) {
        first_started_.insert(inbox.started.begin(), inbox.started.end());
        for (const auto& [label, results] : inbox.results) accept(format_result(label, results, format_));
        for (ResultLine& line : inbox.lines) accept(std::move(line));
      }
      write_ready();
      if (starts_out_of_order_ && output_.resumable()) set_aside();
      const bool hopeless = failed_at_start_ == kHopelessStart;
      if (!last && !hopeless && now_seconds() < next_save) continue;
      save(last || hopeless);
      if (hopeless) {
        fail("the first {} requests all failed, so the job has stopped; {}{}", kHopelessStart,
             tally().error_lines().front(),
             output_.resumable() ? ". Correct them and use --overwrite, or go on with --resume" : "");
      }
      next_save = now_seconds() + kSyncSeconds;
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  ended_ = true;
  changed_.notify_all();
}

void ResultWriter::note_error(const ResultLine& line) {
  output_.prepare_for_retry();
  if (is_first_attempt_ && first_started_.contains(line.place)) ++failed_at_start_;
  if (tally_.errors - kept_errors_ <= kErrorsShown)
    log::warn("a request failed at {}", shortened_error(line.outcome.error));
}

void ResultWriter::accept(ResultLine line) {
  {
    const std::lock_guard lock(mutex_);
    tally_.add(line.place, line.outcome);
  }
  if (line.outcome.failed()) note_error(line);
  unwritten_bytes_ += std::ssize(line.text);
  const int64_t place = line.place;
  unwritten_.emplace(place, std::move(line));
  if (unwritten_bytes_ <= kMostBytesInMemory) return;
  write_ready();
  if (unwritten_bytes_ > kMostBytesInMemory / 2) set_aside();
}

void ResultWriter::write_ready() {
  const auto take_next = [&]() -> std::optional<std::string> {
    const auto found = unwritten_.extract(next_place_);
    // Copying a long side file could outlast the time that a stopped job is given.
    if (!found) return stopping_ ? std::nullopt : pending_.take(next_place_);
    unwritten_bytes_ -= std::ssize(found.mapped().text);
    return std::move(found.mapped().text);
  };
  std::string lines;
  while (std::optional<std::string> text = take_next()) {
    ++next_place_;
    lines = lines.empty() ? std::move(*text) : std::move(lines) + *text;
    if (std::ssize(lines) > kMostBytesInMemory) output_.append(std::exchange(lines, {}));
  }
  output_.append(lines);
  saved_ = next_place_ + (output_.resumable() ? pending_.count() : 0);
}

void ResultWriter::set_aside() {
  for (const auto& [place, line] : unwritten_) pending_.add(line);
  unwritten_.clear();
  unwritten_bytes_ = 0;
  if (output_.resumable()) saved_ = next_place_ + pending_.count();
}

void ResultWriter::save(bool last) {
  if (output_.resumable()) set_aside();
  output_.sync();
  pending_.sync(next_place_);
  if (!last && now_seconds() < work_recorded_at_ + kRecordWorkSeconds) return;
  std::unique_lock lock(mutex_);
  std::optional<Work> work = work_;
  lock.unlock();
  work_recorded_at_ = now_seconds();
  if (!work) return;
  work->peak_memory_bytes = std::max(work->peak_memory_bytes, peak_resident_bytes());
  output_.record_work(*work);
}

}  // namespace lockstep
