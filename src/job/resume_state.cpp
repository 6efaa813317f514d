#include "job/resume_state.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr const char* kFormat = "lockstep-resume";
constexpr int64_t kLargestState = 16 << 20;

}  // namespace

// A count that a state lacks is 0.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Work, attempts, seconds, prompt_tokens, completion_tokens,
                                                steps, computed_tokens, prefix_hit_tokens, preemptions,
                                                guessed_tokens, accepted_tokens, peak_memory_bytes)

Work Work::operator+(const Work& more) const {
  Work sum = *this;
  for (const auto count :
       {&Work::attempts, &Work::prompt_tokens, &Work::completion_tokens, &Work::steps, &Work::computed_tokens,
        &Work::prefix_hit_tokens, &Work::preemptions, &Work::guessed_tokens, &Work::accepted_tokens})
    sum.*count += more.*count;
  sum.seconds += more.seconds;
  sum.peak_memory_bytes = std::max(peak_memory_bytes, more.peak_memory_bytes);
  return sum;
}

ResumeState read_resume_state(const std::filesystem::path& path) {
  const Json json = read_json_file(path, kLargestState);
  if (!json.is_object() || json.value("format", Json()) != kFormat)
    fail(R"({} is no resume state: expected "format": "{}")", path.string(), kFormat);
  const Json version = json.value("version", Json());
  if (version != 1 && version != ResumeState::kVersion) {
    fail("{} has version {}; this Lockstep reads versions 1 to {}", path.string(), describe(version),
         ResumeState::kVersion);
  }
  try {
    ResumeState state{version, json.at("job")};
    if (state.version == 1) {
      using std::chrono::system_clock;
      state.stamp.created = system_clock::to_time_t(std::chrono::time_point_cast<system_clock::duration>(
          std::chrono::file_clock::to_sys(std::filesystem::last_write_time(path))));
    } else {
      state.stamp = {json.at("created"), json.at("model")};
      state.utc_offset = json.value("utc_offset", int64_t{0});
      state.requests = json.value("requests", int64_t{0});
      state.model_files = json.value("model_files", "");
      state.work = json.value("work", Work());
    }
    if (state.version == 1 || json.at("every_cr_ends_a_line").get<bool>())
      state.line_ends = LineEnds::EveryReturn;
    return state;
  } catch (const Json::exception& error) {
    fail("{} is damaged: {}", path.string(), reason_of(error));
  }
}

void write_resume_state(const std::filesystem::path& path, const ResumeState& state) {
  const Json json = {
      {"format", kFormat},          {"version", state.version},
      {"job", state.job},           {"created", state.stamp.created},
      {"model", state.stamp.model}, {"utc_offset", state.utc_offset},
      {"requests", state.requests}, {"model_files", state.model_files},
      {"work", state.work},         {"every_cr_ends_a_line", state.line_ends == LineEnds::EveryReturn}};
  replace_file(path, json_text(json, 2) + "\n");
}

std::string first_change(const JobIdentity& before, const JobIdentity& now) {
  for (const JobIdentity* either : {&before, &now}) {
    for (const auto& entry : *either) {
      const auto shown = [&](const JobIdentity& job) {
        return job.contains(entry.first) ? job.at(entry.first) : "not set";
      };
      if (shown(before) == shown(now)) continue;
      return fmt::format("{} has changed. It was {}, and is now {}", excerpt(entry.first),
                         excerpt(shown(before)), excerpt(shown(now)));
    }
  }
  return "";
}

}  // namespace lockstep
