#include "job/summary.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "core/version.h"
#include "job/progress.h"

namespace lockstep {
namespace {

bool is_summary(const File& file) {
  constexpr int64_t kLargestSummary = 1 << 16;
  if (file.size() > kLargestSummary) return false;
  const Json json = Json::parse(read_file(file.path(), kLargestSummary), nullptr, false);
  return json.contains("requests") && json.contains("output_tokens_per_s") && json.contains("preemptions");
}

OrderedJson text_or_null(const std::string& text) { return text.empty() ? OrderedJson() : OrderedJson(text); }

void add_work(const Work& work, OrderedJson& json) {
  json["prompt_tokens"] = work.prompt_tokens;
  json["completion_tokens"] = work.completion_tokens;
  json["seconds"] = work.seconds;
  json["output_tokens_per_s"] = work.per_second(work.completion_tokens);
  json["total_tokens_per_s"] = work.per_second(work.prompt_tokens + work.completion_tokens);
  json["prefix_hit_tokens"] = work.prefix_hit_tokens;
  json["computed_tokens"] = work.computed_tokens;
  json["steps"] = work.steps;
  json["preemptions"] = work.preemptions;
  json["guessed_tokens"] = work.guessed_tokens;
  json["accepted_tokens"] = work.accepted_tokens;
  json["peak_memory_bytes"] = work.peak_memory_bytes;
}

// Its token counts replace the work's, since they also cover an attempt that was killed before it could
// record its own.
void add_tally(const Tally& tally, OrderedJson& json) {
  json["prompt_tokens"] = tally.counts.prompt_tokens;
  json["completion_tokens"] = tally.counts.completion_tokens;
  for (size_t i = 0; i < kFinishReasons.size(); ++i)
    json["finish_reasons"][kFinishReasons[i]] = tally.counts.finishes[i];
  json["errors"] = tally.errors;
  json["error_kinds"] = OrderedJson::array();
  for (const ErrorKind& kind : tally.error_kinds)
    json["error_kinds"].push_back({{"kind", kind.name}, {"count", kind.count}, {"first", kind.example}});
}

void add_setting(const JobSetting& setting, OrderedJson& json) {
  json["model"] = setting.model;
  json["revision"] = text_or_null(setting.revision);
  json["device"] = setting.device;
  json["dtype"] = setting.dtype;
  json["kv_dtype"] = setting.kv_dtype;
  json["quantization"] = setting.quantization;
  json["layout"] = {
      {"tp", setting.layout.tensor}, {"pp", setting.layout.stages}, {"dp", setting.layout.replicas}};
  json["shard"] = text_or_null(setting.shard);
  json["device_memory_bytes"] = setting.device_memory_bytes;
  json["version"] = version();
}

}  // namespace

void JobSummary::log() const {
  tally.log();
  const Work all = work();
  log::info(
      "{}: {} requests{}, {} errors{}; {} prompt tokens ({} prefix hits) and {} generated in {}{}, {}; peak "
      "memory {}{}",
      tally.errors == 0 ? "done" : "done, but some requests have an error record (exit status 3)",
      tally.results, resumed > 0 ? fmt::format(" ({} resumed)", resumed) : "", tally.errors,
      repeats.count > 0 ? fmt::format(", {} repeated ids", repeats.count) : "", tally.counts.prompt_tokens,
      all.prefix_hit_tokens, tally.counts.completion_tokens, format_duration(all.seconds),
      all.attempts > 1 ? fmt::format(" over {} attempts", all.attempts) : "",
      describe_rates(all.prompt_tokens, all.completion_tokens, all.seconds),
      format_bytes(all.peak_memory_bytes),
      setting.device_memory_bytes > 0
          ? fmt::format(", and {} on the GPU", format_bytes(setting.device_memory_bytes))
          : "");
}

SummaryFile::SummaryFile(const std::filesystem::path& path)
    : file_(path, O_WRONLY | O_CREAT | O_APPEND), replaces_(file_.is_regular() && !names_a_descriptor(path)) {
  if (replaces_ && file_.size() > 0 && !is_summary(file_)) {
    fail("--summary {} exists, and is not an earlier summary. Remove it, or name another file",
         path.string());
  }
  if (replaces_) file_.truncate(0);
}

void SummaryFile::write(const JobSummary& summary) const {
  OrderedJson json = {{"finished", summary.finished},
                      {"requests", summary.tally.results},
                      {"resumed", summary.resumed},
                      {"repeated_ids", summary.repeats.count},
                      {"first_repeated_id", text_or_null(summary.repeats.first)}};
  add_work(summary.work(), json);
  add_tally(summary.tally, json);
  json["attempts"] = summary.work().attempts;
  add_work(summary.this_attempt, json["this_attempt"]);
  add_setting(summary.setting, json);
  const std::string line = json_text(json) + "\n";
  replaces_ ? File::create(file_.path()).write(line) : file_.write(line);
}

}  // namespace lockstep
