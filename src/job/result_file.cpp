#include "job/result_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <nlohmann/json.hpp>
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

bool answers(const OrderedJson& result, const InputLine& request) {
  if (!result.is_object() || !result.contains("custom_id")) return false;
  const OrderedJson& id = result["custom_id"];
  const bool same_id = id == OrderedJson::parse(request.custom_id);
  if (result.contains("line")) return same_id && result["line"] == request.line.number;
  // Version 1 has no line numbers, and gave the position to every line that it could not parse.
  return same_id || id == std::to_string(request.position);
}

}  // namespace

bool is_whole(const std::optional<Line>& line) {
  return line && line->terminated && line->text.find('\0') == std::string::npos;
}

void KeptResults::add(int64_t place, const Outcome& outcome) {
  if (place >= std::ssize(answered)) answered.resize(place + 1);
  answered[place] = true;
  tally.add(place, outcome);
}

ResultFile::ResultFile(const fs::path& path, IfExists if_exists)
    : remove_if_unused_(!path.empty() && !fs::exists(fs::symlink_status(path))),
      file_(path.empty() ? File::standard_output() : File(path, kOpenFlags)),
      resumable_(!path.empty() && file_.is_regular() && !names_a_descriptor(path)),
      retries_(if_exists == IfExists::RetryErrors) {
  if (!resumable_) {
    if (if_exists == IfExists::Resume || retries_)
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

Work ResultFile::fruitless_work(const JobIdentity& identity) const {
  try {
    const ResumeState state = read_resume_state(beside(kStateSuffix));
    return state.job == identity && state.work.prompt_tokens == 0 ? state.work : Work();
  } catch (const Error&) {
    return {};  // Without results, a state that is missing or damaged is of no account.
  }
}

KeptResults ResultFile::review(const JobIdentity& identity, JobInput& input) {
  KeptResults kept;
  if (!earlier_) return kept;
  if (const std::string change = first_change(earlier_->job, identity); !change.empty()) {
    const bool may_be_corrected = change.starts_with(kInputItem) && fs::exists(beside(kHashesSuffix));
    refuse_to_resume(change +
                     (may_be_corrected ? ". If you corrected only what failed, add --retry-errors" : ""));
  }
  review_output(input, kept);
  read_earlier_side_file([&](const PendingResults::Record& record) {
    if (record.place < reviewed_ || kept.has(record.place)) return;
    if (retries_ && record.failed) {
      ++kept.retried;
    } else {
      kept.add(record.place, outcome_of(parse_ordered_json(record.result, beside(kPendingSuffix).string())));
    }
  });
  if (retries_) input.rewind();
  return kept;
}

void ResultFile::review_output(JobInput& input, KeptResults& kept) {
  const File written = File::open_for_reading(file_.path());
  LineReader results(written);
  for (auto line = results.next(); is_whole(line); line = results.next(), ++reviewed_) {
    const OrderedJson result = parse_ordered_json(
        line->text, fmt::format("cannot resume {}: line {}", file_.path().string(), line->number));
    const std::optional<InputLine> request = input.next();
    if (!request)
      refuse_to_resume(fmt::format("line {} is past the input's {} requests", line->number, reviewed_));
    const Outcome outcome = outcome_of(result);
    if (retries_ && outcome.failed()) {
      ++kept.retried;
      continue;
    }
    if (!answers(result, *request)) {
      refuse_to_resume(fmt::format("line {} should answer custom_id {} of the input's line {}, but is {}",
                                   line->number, excerpt(request->custom_id), request->line.number,
                                   excerpt(line->text)));
    }
    kept.add(request->place, outcome);
    if (kept.retried > 0) continue;
    ++staying_;
    bytes_ = results.offset();
  }
}

// Version 1 wrote none, so one beside it is another job's.
void ResultFile::read_earlier_side_file(const PendingResults::Visitor& visit) const {
  if (earlier_ && earlier_->version > 1 && fs::exists(beside(kPendingSuffix)))
    PendingResults::read(File::open_for_reading(beside(kPendingSuffix)), visit);
}

void ResultFile::check_corrections(JobInput& input, const KeptResults& kept) const {
  if (kept.tally.results == 0) return;
  const std::optional<LineHashes> before =
      LineHashes::open(beside(kHashesSuffix), earlier_->job.at(kInputItem));
  if (!before) {
    refuse_to_resume(
        kept.retried == 0
            ? "the input has changed, and no request has an error record"
            : fmt::format("the input has changed, and {}, which tells in which lines, is missing",
                          beside(kHashesSuffix).string()));
  }
  if (const int64_t requests = input.digest().value().requests; requests != earlier_->requests) {
    refuse_to_resume(fmt::format(
        "the input had {} requests, and now has {}. Correct a line where it stands, and add or remove none",
        earlier_->requests, requests));
  }
  while (const std::optional<InputLine> request = input.next()) {
    if (kept.has(request->place) && !before->matches(request->place, request->line)) {
      refuse_to_resume(
          fmt::format("line {} of the input has changed or moved, but it has its result. Only lines with an "
                      "error record may be corrected",
                      request->line.number));
    }
  }
  input.rewind();
}

// The side file gets every kept result that does not stay in the output.
void ResultFile::set_aside(const KeptResults& kept, PendingResults& pending) const {
  pending.refill([&](const PendingResults::Visitor& keep) {
    std::vector<bool> wanted = kept.answered;
    const auto offer = [&](const PendingResults::Record& record) {
      if (record.place < staying_ || !kept.has(record.place) || !wanted[record.place] ||
          (retries_ && record.failed))
        return;
      wanted[record.place] = false;
      keep(record);
    };
    const File written = File::open_for_reading(file_.path());
    LineReader lines(bytes_of_file(written, bytes_), file_.path(), INT64_MAX);
    for (int64_t place = staying_; place < reviewed_; ++place)
      offer({place, false, lines.next().value().text});
    read_earlier_side_file(offer);
  });
}

// In this order, no crash loses a result, or leaves one job's results beside another's state.
PendingResults ResultFile::begin(const ResumeState& state, const KeptResults& kept,
                                 const LineHashes* hashes) {
  remove_if_unused_ = false;
  if (!resumable_) return {{}, 0};
  state_ = state;
  unsaved_hashes_ = hashes;
  const auto cut = [&] {
    if (file_.size() != bytes_) file_.truncate(bytes_);
    file_.sync();
    synced_bytes_ = bytes_;
  };
  if (!earlier_) cut();
  if (!earlier_ || earlier_->version != state.version) {
    fs::remove(beside(kHashesSuffix));
    if (fs::remove(beside(kPendingSuffix))) sync_folder(folder());
    write_resume_state(beside(kStateSuffix), state);
  }
  PendingResults pending(beside(kPendingSuffix), staying_);
  // A part must also take the corrections to other parts' lines.
  const bool needs_hashes = kept.tally.errors + kept.retried > 0 || state.job.contains(Shard::kFlag);
  if (earlier_) {
    if (kept.tally.results > staying_ || fs::exists(beside(kPendingSuffix))) set_aside(kept, pending);
    cut();
    if (earlier_->job != state.job || earlier_->model_files != state.model_files)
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
