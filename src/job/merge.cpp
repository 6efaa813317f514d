#include "job/merge.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "job/job_identity.h"
#include "protocol/json_values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 32 << 10;  // Small, since thousands of parts may be read at once.
constexpr size_t kMostProblemsShown = 20;

struct Part {
  std::string name;
  ResumeState state;
  Shard shard;
};

// A pattern such as part-* finds these too.
bool is_beside_an_output(const std::string& name) {
  return name.ends_with(kStateSuffix) || name.ends_with(kPendingSuffix) || name.ends_with(kHashesSuffix);
}

Part open_part(const std::string& name) {
  if (!fs::exists(name)) fail("{} is missing", name);
  if (!fs::exists(name + kStateSuffix))
    fail("{} is unfinished, or was moved without {}{}, which says what part it is", name, name, kStateSuffix);
  Part part{name, read_resume_state(name + kStateSuffix)};
  const auto shard = part.state.job.extract(Shard::kFlag);
  if (!shard) fail("{} is no part: its job had no --shard", name);
  part.shard = Shard::parse(shard.mapped());
  if (part.state.job[kInputItem] == kStreamInput)
    fail("{} was made from a stream, so it is unknown whether it is finished", name);
  return part;
}

void check_same_job(const Part& first, const Part& part) {
  if (part.shard.count != first.shard.count)
    fail("{} is part {}, but {} is part {}", part.name, part.shard.text(), first.name, first.shard.text());
  const std::string change =
      first_change(without_hardware(first.state.job), without_hardware(part.state.job));
  if (!change.empty()) {
    const bool may_be_corrected =
        change.starts_with(kInputItem) || change.starts_with("--truncate-prompt-tokens");
    fail("{} is from another job than {}: {}{}", part.name, first.name, change,
         may_be_corrected ? ". After a correction, run every part with --resume --retry-errors" : "");
  }
  if (part.state.job != first.state.job) {
    log::warn("{} ran on other hardware than {}, so it rounds differently: {}", part.name, first.name,
              first_change(first.state.job, part.state.job));
  }
}

// Also adds its results to `tally`.
void check_finished(const Part& part, Tally& tally) {
  const File file = File::open_for_reading(part.name);
  LineReader lines(file);
  int64_t results = 0;
  OrderedJson last_answered = 0;
  for (auto line = lines.next(); is_whole(line); line = lines.next(), ++results) {
    const OrderedJson result =
        parse_ordered_json(line->text, fmt::format("{}: line {}", part.name, line->number));
    if (const OrderedJson& answered = member_of(result, "line");
        !answered.is_number() || answered <= std::exchange(last_answered, answered))
      fail("{}: line {} is out of the input's order", part.name, line->number);
    tally.add(results * part.shard.count + part.shard.index, outcome_of(result));
  }
  const int64_t expected = part.shard.share_of(part.state.requests);
  if (results > expected) fail("{} has {} results; expected {}", part.name, results, expected);
  if (results < expected) {
    fail("{} is unfinished, with {} of its {} results; run --shard {} again with --resume", part.name,
         results, expected, part.shard.text());
  }
}

// By their index. Throws with all that is wrong, not only the first.
std::vector<Part> collect_parts(const std::vector<std::string>& names, Tally& tally) {
  std::map<int64_t, Part> found;
  std::vector<std::string> problems;
  for (const std::string& name : names) {
    if (is_beside_an_output(name)) continue;
    try {
      const Part part = open_part(name);
      if (!found.empty()) check_same_job(found.begin()->second, part);
      if (const auto [other, added] = found.emplace(part.shard.index, part); !added)
        fail("{} and {} are both part {}", other->second.name, name, part.shard.text());
      check_finished(part, tally);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  std::vector<Part> parts;
  const int64_t count = found.empty() ? 0 : found.begin()->second.shard.count;
  for (int64_t index = 0; index < count; ++index) {
    if (found.contains(index)) {
      parts.push_back(std::move(found.at(index)));
    } else {
      problems.push_back(fmt::format("part {} is missing", Shard{index, count}.text()));
    }
  }
  if (problems.empty() && parts.empty()) problems.emplace_back("no part is named");
  if (problems.size() > kMostProblemsShown) {
    problems[kMostProblemsShown - 1] = fmt::format("and {} more", problems.size() - kMostProblemsShown + 1);
    problems.resize(kMostProblemsShown);
  }
  if (!problems.empty()) fail("cannot merge:\n  {}", fmt::format("{}", fmt::join(problems, "\n  ")));
  return parts;
}

// The usual limit of 1,024 is less than the parts that a job may have.
void allow_many_open_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) fail_errno("read", "the limit on open files");
  limit.rlim_cur = limit.rlim_max;
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) fail_errno("raise", "the limit on open files");
}

// Nothing if a part has lost its own.
std::optional<LineHashes> interleave_hashes(const std::vector<Part>& parts,
                                            const fs::path& temporary_folder) {
  std::vector<LineHashes> each;
  for (const Part& part : parts) {
    std::optional<LineHashes> found =
        LineHashes::open(part.name + kHashesSuffix, part.state.job.at(kInputItem));
    if (!found) return std::nullopt;
    each.push_back(std::move(*found));
  }
  LineHashes all(temporary_folder);
  for (int64_t position = 0; position < parts[0].state.requests; ++position)
    all.add_from(each[position % std::ssize(parts)], position / std::ssize(parts));
  return all;
}

void interleave(const std::vector<Part>& parts, ResultFile& output) {
  std::deque<File> files;  // A deque never moves them, and the readers point to them.
  std::vector<LineReader> readers;
  readers.reserve(parts.size());
  for (const Part& part : parts)
    readers.emplace_back(bytes_of_file(files.emplace_back(File::open_for_reading(part.name)), 0, kBlockBytes),
                         part.name, INT64_MAX);
  std::string lines;
  for (int64_t position = 0; position < parts[0].state.requests; ++position) {
    const std::optional<Line> line = readers[position % parts.size()].next();
    if (!line || !is_whole(line)) fail("{} changed while it was merged", parts[position % parts.size()].name);
    (lines += line->text) += '\n';
    if (std::ssize(lines) > kBlockBytes) output.append(std::exchange(lines, {}));
  }
  output.append(lines);
  output.sync();
}

}  // namespace

Tally merge_parts(const std::string& output, const std::vector<std::string>& parts, IfExists if_exists) {
  check_output_name(output);
  if (fs::exists(output + kStateSuffix) &&
      read_resume_state(output + kStateSuffix).job.contains(Shard::kFlag))
    fail_usage("{} is itself a part. Name the merged file first, and then the parts", output);
  if (if_exists == IfExists::Refuse && fs::is_regular_file(output) && !fs::is_empty(output))
    fail("{} exists. Use --overwrite to replace it", output);
  Tally tally;
  const std::vector<Part> found = collect_parts(parts, tally);
  ResumeState state = found[0].state;
  state.work = {};
  for (const Part& part : found) {
    if (fs::exists(output) && fs::equivalent(output, part.name))
      fail_usage("{} is the part {}", output, part.name);
    state.work = state.work + part.state.work;
  }
  ResultFile merged(output == "-" ? "" : output, if_exists);
  allow_many_open_files();
  const std::optional<LineHashes> hashes =
      tally.errors > 0 && merged.resumable() ? interleave_hashes(found, merged.folder()) : std::nullopt;
  merged.begin(state, {}, hashes ? &*hashes : nullptr);
  merged.prepare_for_retry();
  interleave(found, merged);
  return tally;
}

}  // namespace lockstep
