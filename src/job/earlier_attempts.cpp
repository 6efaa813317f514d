#include "job/earlier_attempts.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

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

EarlierAttempts::EarlierAttempts(fs::path output, bool retries)
    : output_(std::move(output)), retries_(retries) {
  if (!fs::exists(beside(kStateSuffix))) {
    refuse_to_resume(fmt::format("{}, which says what job wrote it, is missing", beside(kStateSuffix)));
  }
  try {
    state_ = read_resume_state(beside(kStateSuffix));
  } catch (const Error& error) {
    refuse_to_resume(error.what());
  }
}

void EarlierAttempts::refuse_to_resume(std::string_view reason) const {
  fail("cannot resume {}: {}. Use --overwrite to start again, or another --output", output_.string(), reason);
}

KeptResults EarlierAttempts::review(const JobIdentity& identity, JobInput& input) const {
  KeptResults kept;
  if (const std::string change = first_change(state_.job, identity); !change.empty()) {
    const bool may_be_corrected = change.starts_with(kInputItem) && fs::exists(beside(kHashesSuffix));
    refuse_to_resume(change +
                     (may_be_corrected ? ". If you corrected only what failed, add --retry-errors" : ""));
  }
  review_output(input, kept);
  read_side_file([&](const PendingResults::Record& record) {
    if (record.place < kept.output_lines || kept.has(record.place)) return;
    if (retries_ && record.failed) {
      ++kept.retried;
    } else {
      kept.add(record.place, outcome_of(parse_ordered_json(record.result, beside(kPendingSuffix))));
    }
  });
  if (retries_) input.rewind();
  return kept;
}

void EarlierAttempts::review_output(JobInput& input, KeptResults& kept) const {
  const File written = File::open_for_reading(output_);
  LineReader results(written);
  for (auto line = results.next(); is_whole(line); line = results.next(), ++kept.output_lines) {
    const OrderedJson result = parse_ordered_json(
        line->text, fmt::format("cannot resume {}: line {}", output_.string(), line->number));
    const std::optional<InputLine> request = input.next();
    if (!request)
      refuse_to_resume(
          fmt::format("line {} is past the input's {} requests", line->number, kept.output_lines));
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
    ++kept.staying_lines;
    kept.staying_bytes = results.offset();
  }
}

// Version 1 wrote none, so one beside it is another job's.
void EarlierAttempts::read_side_file(const PendingResults::Visitor& visit) const {
  if (state_.version > 1 && fs::exists(beside(kPendingSuffix)))
    PendingResults::read(File::open_for_reading(beside(kPendingSuffix)), visit);
}

void EarlierAttempts::check_corrections(JobInput& input, const KeptResults& kept) const {
  if (kept.tally.results == 0) return;
  const std::optional<LineHashes> before = LineHashes::open(beside(kHashesSuffix), state_.job.at(kInputItem));
  if (!before) {
    refuse_to_resume(
        kept.retried == 0
            ? "the input has changed, and no request has an error record"
            : fmt::format("the input has changed, and {}, which tells in which lines, is missing",
                          beside(kHashesSuffix)));
  }
  if (const int64_t requests = input.digest().value().requests; requests != state_.requests) {
    refuse_to_resume(fmt::format(
        "the input had {} requests, and now has {}. Correct a line where it stands, and add or remove none",
        state_.requests, requests));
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

void EarlierAttempts::visit_displaced(const KeptResults& kept, const PendingResults::Visitor& keep) const {
  std::vector<bool> wanted = kept.answered;
  const auto offer = [&](const PendingResults::Record& record) {
    if (record.place < kept.staying_lines || !kept.has(record.place) || !wanted[record.place] ||
        (retries_ && record.failed))
      return;
    wanted[record.place] = false;
    keep(record);
  };
  const File written = File::open_for_reading(output_);
  LineReader lines(bytes_of_file(written, kept.staying_bytes), output_, INT64_MAX);
  for (int64_t place = kept.staying_lines; place < kept.output_lines; ++place)
    offer({place, false, lines.next().value().text});
  read_side_file(offer);
}

}  // namespace lockstep
