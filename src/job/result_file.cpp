#include "job/result_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kOpenFlags = O_WRONLY | O_CREAT | O_APPEND;
// Ranks outlive a killed mpirun by about a second, and a restart should not fail for that.
constexpr double kLockPatienceSeconds = 5;

bool answers(const Json& result, const InputLine& request) {
  if (!result.is_object() || !result.contains("custom_id")) return false;
  const Json& id = result["custom_id"];
  const bool same_id = id == Json::parse(request.custom_id);
  if (result.contains("line")) return same_id && result["line"] == request.line.number;
  // Version 1 has no line numbers, and gave the position to every line that it could not parse.
  return same_id || id == std::to_string(request.position);
}

}  // namespace

ResultFile::ResultFile(const fs::path& path, IfExists if_exists)
    : remove_if_unused_(!path.empty() && !fs::exists(fs::symlink_status(path))),
      file_(path.empty() ? File::standard_output() : File(path, kOpenFlags)),
      resumable_(!path.empty() && file_.is_regular() && !names_a_descriptor(path)) {
  if (!resumable_) {
    if (if_exists == IfExists::Resume) fail_usage("--resume needs --output to name an ordinary file");
    return;
  }
  // The job that held the lock may have failed to start, and removed the file.
  for (lock(); !file_.is_at(path); lock()) file_ = File(path, kOpenFlags);
  const fs::path results = file_.size() > 0 ? path : beside(kPendingSuffix);
  if (if_exists == IfExists::Overwrite || !fs::exists(results)) return;
  if (if_exists == IfExists::Refuse) {
    fail("{} exists. Use --resume to finish its job, or --overwrite to replace it", results.string());
  }
  if (!fs::exists(beside(kStateSuffix))) {
    refuse_to_resume(
        fmt::format("{}, which says what job wrote it, is missing", beside(kStateSuffix).string()));
  }
  try {
    earlier_ = read_resume_state(beside(kStateSuffix));
  } catch (const Error& error) {
    refuse_to_resume(error.what());
  }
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

void ResultFile::refuse_to_resume(std::string_view reason) const {
  fail("cannot resume {}: {}. Use --overwrite to start again, or another --output", file_.path().string(),
       reason);
}

KeptResults ResultFile::review(const JobIdentity& identity, JobInput& input) {
  KeptResults kept;
  if (!earlier_) return kept;
  if (const std::string change = first_change(earlier_->job, identity); !change.empty())
    refuse_to_resume(change);
  const File written = File::open_for_reading(file_.path());
  LineReader results(written);
  // A kill tears the last line; a power cut may leave zeros where the unsynced lines were.
  for (auto line = results.next(); line && line->terminated && line->text.find('\0') == std::string::npos;
       line = results.next()) {
    const Json result =
        parse_json(line->text, fmt::format("cannot resume {}: line {}", file_.path().string(), line->number));
    const std::optional<InputLine> request = input.next();
    if (!request)
      refuse_to_resume(fmt::format("line {} is past the input's {} requests", line->number, kept.results));
    if (!answers(result, *request)) {
      refuse_to_resume(fmt::format("line {} should answer custom_id {} of the input's line {}, but is {}",
                                   line->number, excerpt(request->custom_id), request->line.number,
                                   excerpt(line->text)));
    }
    kept.add(request->position, !result.value("error", Json()).is_null());
    bytes_ = results.offset();
  }
  return kept;
}

PendingResults ResultFile::begin(const ResumeState& state, KeptResults& kept) {
  remove_if_unused_ = false;
  if (!resumable_) return {{}, 0};
  // In this order, no crash leaves one job's results beside another's state.
  file_.truncate(bytes_);
  file_.sync();
  synced_bytes_ = bytes_;
  if (!earlier_ || earlier_->version != state.version) {
    if (fs::remove(beside(kPendingSuffix))) sync_folder(folder());
    write_resume_state(beside(kStateSuffix), state);
  }
  PendingResults pending(beside(kPendingSuffix), kept.results);
  pending.recover(kept);
  return pending;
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
