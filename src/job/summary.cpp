#include "job/summary.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/units.h"

namespace lockstep {
namespace {

bool is_summary(const File& file) {
  constexpr int64_t kLargestSummary = 1 << 16;
  if (file.size() > kLargestSummary) return false;
  const Json json = Json::parse(read_file(file.path(), kLargestSummary), nullptr, false);
  return json.contains("requests") && json.contains("output_tokens_per_s") && json.contains("preemptions");
}

}  // namespace

std::string JobSummary::text() const {
  return fmt::format(
      "{}: {} requests{}, {} errors{}; {} prompt tokens ({} prefix hits) and {} generated in {}, {:.1f} "
      "tokens/s; peak memory {}{}",
      errors() == 0 ? "done" : "done, but some requests have an error record (exit status 3)", requests(),
      resumed > 0 ? fmt::format(" ({} resumed)", resumed) : "", errors(),
      repeats.count > 0 ? fmt::format(", {} repeated ids", repeats.count) : "", this_run.prompt_tokens,
      engine.reused_tokens, this_run.completion_tokens, format_duration(seconds), tokens_per_second(),
      format_bytes(peak_memory_bytes),
      device_memory_bytes > 0 ? fmt::format(", and {} on the GPU", format_bytes(device_memory_bytes)) : "");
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
  const nlohmann::ordered_json json = {
      {"finished", summary.finished},
      {"requests", summary.requests()},
      {"resumed", summary.resumed},
      {"errors", summary.errors()},
      {"repeated_ids", summary.repeats.count},
      {"first_repeated_id", summary.repeats.count > 0 ? Json(summary.repeats.first) : Json()},
      {"prompt_tokens", summary.this_run.prompt_tokens},
      {"completion_tokens", summary.this_run.completion_tokens},
      {"seconds", summary.seconds},
      {"output_tokens_per_s", summary.tokens_per_second()},
      {"prefix_hit_tokens", summary.engine.reused_tokens},
      {"computed_tokens", summary.engine.computed_tokens},
      {"steps", summary.engine.steps},
      {"preemptions", summary.engine.preemptions},
      {"peak_memory_bytes", summary.peak_memory_bytes},
      {"device_memory_bytes", summary.device_memory_bytes}};
  const std::string line = json.dump() + "\n";
  replaces_ ? File::create(file_.path()).write(line) : file_.write(line);
}

}  // namespace lockstep
