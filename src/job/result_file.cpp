#include "job/result_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <thread>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kOpenFlags = O_WRONLY | O_CREAT | O_APPEND;
// Ranks outlive a killed mpirun by about a second, and a restart should not fail for that.
constexpr double kLockPatienceSeconds = 5;

}  // namespace

ResultFile::ResultFile(const fs::path& path, IfExists if_exists)
    : remove_if_unused_(!path.empty() && !fs::exists(fs::symlink_status(path))),
      file_(path.empty() ? File::standard_output() : File(path, kOpenFlags)),
      resumable_(!path.empty() && file_.is_regular() && !names_a_descriptor(path)) {
  if (!resumable_) {
    if (if_exists == IfExists::Resume || if_exists == IfExists::RetryErrors)
      fail_usage("--resume needs --output to name an ordinary file");
    return;
  }
  // The job that held the lock may have failed to start, and removed the file.
  for (lock(); !file_.is_at(path); lock()) file_ = File(path, kOpenFlags);
  const fs::path results = file_.size() > 0 ? path : beside(kPendingSuffix);
  if (if_exists == IfExists::Overwrite || !fs::exists(results)) return;
  if (if_exists == IfExists::Refuse) {
    fail("{} exists. Use --resume to finish its job, or --overwrite to replace it", results.string());
  }
  earlier_.emplace(path, if_exists == IfExists::RetryErrors);
}

ResultFile::~ResultFile() {
  std::error_code ignored;
  if (remove_if_unused_ && fs::is_empty(file_.path(), ignored)) fs::remove(file_.path(), ignored);
}

void ResultFile::lock() const {
  const double deadline = now_seconds() + kLockPatienceSeconds;
  while (::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    // Some network file systems have no locks. sync() then finds out if another job writes the file.
    if (errno == ENOLCK || errno == ENOSYS) return;
    if (errno != EWOULDBLOCK && errno != EINTR) fail_errno("lock", file_.path().string());
    if (now_seconds() > deadline) fail("{} is locked: another job is writing it", file_.path().string());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

fs::path ResultFile::folder() const {
  return resumable_ ? fs::absolute(file_.path()).parent_path() : fs::path();
}

Work ResultFile::fruitless_work(const JobIdentity& identity) const {
  try {
    const ResumeState state = read_resume_state(beside(kStateSuffix));
    return state.job == identity && state.work.prompt_tokens == 0 ? state.work : Work();
  } catch (const Error&) {
    return {};  // Without results, a state that is missing or damaged is of no account.
  }
}

// In this order, no crash loses a result, or leaves one job's results beside another's state.
PendingResults ResultFile::begin(const ResumeState& state, const KeptResults& kept,
                                 const LineHashes* hashes) {
  remove_if_unused_ = false;
  if (!resumable_) return {{}, 0};
  state_ = state;
  bytes_ = kept.staying_bytes;
  unsaved_hashes_ = hashes;
  const auto cut = [&] {
    if (file_.size() != bytes_) file_.truncate(bytes_);
    file_.sync();
    synced_bytes_ = bytes_;
  };
  if (!earlier_) cut();
  if (!earlier_ || earlier_->state().version != state.version) {
    fs::remove(beside(kHashesSuffix));
    if (fs::remove(beside(kPendingSuffix))) sync_folder(folder());
    write_resume_state(beside(kStateSuffix), state);
  }
  PendingResults pending(beside(kPendingSuffix), kept.staying_lines);
  // A part must also take the corrections to other parts' lines.
  const bool needs_hashes = kept.tally.errors + kept.retried > 0 || state.job.contains(Shard::kFlag);
  if (earlier_) {
    if (kept.tally.results > kept.staying_lines || fs::exists(beside(kPendingSuffix)))
      pending.refill([&](const PendingResults::Visitor& keep) { earlier_->visit_displaced(kept, keep); });
    cut();
    if (earlier_->state().job != state.job || earlier_->state().model_files != state.model_files)
      write_resume_state(beside(kStateSuffix), state);
  }
  if (needs_hashes) prepare_for_retry();
  return pending;
}

void ResultFile::prepare_for_retry() {
  const LineHashes* hashes = std::exchange(unsaved_hashes_, nullptr);
  if (hashes != nullptr) hashes->save(beside(kHashesSuffix), state_.job.at(kInputItem));
}

void ResultFile::record_work(const Work& work) {
  if (!resumable_) return;
  state_.work = work;
  write_resume_state(beside(kStateSuffix), state_);
}

void ResultFile::append(std::string_view lines) {
  file_.write(lines);
  bytes_ += std::ssize(lines);
}

void ResultFile::sync() {
  if (synced_bytes_ != bytes_) file_.sync();
  synced_bytes_ = bytes_;
  if (!resumable_) return;
  const std::string name = file_.path().string();
  if (!file_.is_at(name)) fail("{} was removed, moved or replaced while the job wrote it", name);
  if (file_.size() != bytes_) {
    fail("{} was changed by another program while the job wrote it: expected {} bytes, found {}", name,
         bytes_, file_.size());
  }
}

}  // namespace lockstep
