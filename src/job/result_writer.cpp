#include "job/result_writer.h"

#include <utility>

#include "core/error.h"
#include "core/units.h"

namespace lockstep {
namespace {

constexpr double kSyncSeconds = 1;
constexpr int64_t kMostBytesInMemory = 1 << 20;

}  // namespace

ResultWriter::ResultWriter(ResultFile& output, PendingResults pending, ResultFormat format,
                           int64_t first_position)
    : output_(output),
      format_(std::move(format)),
      saved_(first_position + pending.count()),
      next_position_(first_position),
      pending_(std::move(pending)),
      thread_([this] { work(); }) {}

ResultWriter::~ResultWriter() { close(); }

void ResultWriter::add(Label label, std::vector<Result> results) {
  added_.results.emplace_back(std::move(label), std::move(results));
}

void ResultWriter::add(ResultLine line) { added_.lines.push_back(std::move(line)); }

void ResultWriter::submit() {
  const std::lock_guard lock(mutex_);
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
    fail("internal error: request {} has no result", next_position_);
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

Finished ResultWriter::finished() const {
  const std::lock_guard lock(mutex_);
  return finished_;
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
        for (const auto& [label, results] : inbox.results) accept(format_result(label, results, format_));
        for (ResultLine& line : inbox.lines) accept(std::move(line));
      }
      write_ready();
      if (!last && now_seconds() < next_save) continue;
      save();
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

void ResultWriter::accept(ResultLine line) {
  {
    const std::lock_guard lock(mutex_);
    ++finished_.results;
    finished_.errors += line.failed ? 1 : 0;
    finished_.prompt_tokens += line.prompt_tokens;
    finished_.completion_tokens += line.completion_tokens;
  }
  unwritten_bytes_ += std::ssize(line.text);
  const int64_t position = line.position;
  unwritten_.emplace(position, std::move(line));
  if (unwritten_bytes_ <= kMostBytesInMemory) return;
  write_ready();
  if (unwritten_bytes_ > kMostBytesInMemory / 2) set_aside();
}

void ResultWriter::write_ready() {
  const auto take_next = [&]() -> std::optional<std::string> {
    const auto found = unwritten_.extract(next_position_);
    // Copying a long side file could outlast the time that a stopped job is given.
    if (!found) return stopping_ ? std::nullopt : pending_.take(next_position_);
    unwritten_bytes_ -= std::ssize(found.mapped().text);
    return std::move(found.mapped().text);
  };
  std::string lines;
  while (std::optional<std::string> text = take_next()) {
    ++next_position_;
    lines = lines.empty() ? std::move(*text) : std::move(lines) + *text;
    if (std::ssize(lines) > kMostBytesInMemory) output_.append(std::exchange(lines, {}));
  }
  output_.append(lines);
  saved_ = next_position_ + (output_.resumable() ? pending_.count() : 0);
}

void ResultWriter::set_aside() {
  for (const auto& [position, line] : unwritten_) pending_.add(line);
  unwritten_.clear();
  unwritten_bytes_ = 0;
  if (output_.resumable()) saved_ = next_position_ + pending_.count();
}

void ResultWriter::save() {
  if (output_.resumable()) set_aside();
  output_.sync();
  pending_.sync(next_position_);
}

}  // namespace lockstep
