#include "compat/gptj_job.h"

#include <algorithm>

#include "compat/id_lists.h"
#include "core/error.h"
#include "core/file.h"
#include "core/log.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFasterTransformerFolder = "../examples/cpp/gptj";

std::optional<fs::path> find_input(const Ini& ini, const char* name) {
  for (const fs::path& folder : {fs::path(ini.name()).parent_path(), fs::path(kFasterTransformerFolder)}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  return std::nullopt;
}

std::vector<Tokens> read_phrases(const Ini& ini, const char* name, int64_t vocab) {
  const std::optional<fs::path> path = find_input(ini, name);
  if (!path) return {};
  std::vector<Tokens> phrases = parse_phrases(read_file(*path, kMaxIdListBytes), path->string(), vocab);
  log::info("{}: {} phrase(s)", path->string(), phrases.size());
  return phrases;
}

std::vector<Tokens> read_prompts(const Ini& ini, int64_t batch, int64_t vocab) {
  const std::optional<fs::path> path = find_input(ini, "start_ids.csv");
  if (!path) {
    log::warn("there is no start_ids.csv beside {} or in {}; each row starts from start_id", ini.name(),
              kFasterTransformerFolder);
    return {};
  }
  std::vector<Tokens> prompts = parse_prompts(read_file(*path, kMaxIdListBytes), path->string(), vocab);
  if (std::ssize(prompts) == batch) {
    log::info("{}: {} prompt(s)", path->string(), batch);
  } else {
    log::warn("{} has {} prompt(s) and request_batch_size is {}; {}", path->string(), prompts.size(), batch,
              std::ssize(prompts) > batch ? "the last are left out" : "the other rows are prompts of end_id");
  }
  return prompts;
}

}  // namespace

fs::path default_gptj_ini() {
  fs::path theirs = fs::path(kFasterTransformerFolder) / "gptj_config.ini";
  if (fs::exists(theirs)) return theirs;
  return fs::weakly_canonical(program_folder() / "../share/lockstep/configs/gptj_config.ini");
}

GptjJob::GptjJob(const Ini& ini, const GptjSettings& settings) : end_token_(settings.sizes.end_token) {
  const int64_t vocab = settings.sizes.vocab;
  std::vector<Tokens> prompts = read_prompts(ini, settings.batch, vocab);
  for (const Tokens& prompt : prompts) longest_prompt_ = std::max(longest_prompt_, std::ssize(prompt));
  check_length(ini, longest_prompt_);
  prompts.resize(settings.batch,
                 prompts.empty() ? Tokens{settings.sizes.start_token} : Tokens(longest_prompt_, end_token_));

  Decoding decoding = settings.decoding;
  decoding.bad_phrases = read_phrases(ini, "bad_words.csv", vocab);
  rules_.presence_penalty = settings.presence_penalty;
  rules_.stop_phrases = read_phrases(ini, "stop_words.csv", vocab);
  for (Tokens& prompt : prompts) {
    decoding.seed = derive_seed(settings.decoding.seed, std::ssize(requests_));
    requests_.push_back({std::move(prompt), decoding});
  }
}

std::vector<Tokens> GptjJob::rows(const std::vector<Result>& results) const {
  std::vector<Tokens> rows;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (!results[i].error.empty()) fail("row {}: {}", i + 1, results[i].error);
    for (int64_t beam = 0; beam < requests_[i].decoding.n; ++beam) {
      Tokens& row = rows.emplace_back(longest_prompt_ > 0 ? requests_[i].prompt : Tokens());
      if (beam <
          std::ssize(results[i].completions)) {  // Bad words can leave fewer beams than were asked for.
        const Tokens& output = results[i].completions[beam].tokens;
        row.insert(row.end(), output.begin(), output.end());
      }
      row.resize(row_length(), end_token_);
    }
  }
  return rows;
}

std::string format_out_file(const std::vector<Tokens>& rows) {
  std::string text;
  for (const Tokens& row : rows) {
    for (const int32_t token : row) text += fmt::format("{} ", token);
    text += '\n';
  }
  return text;
}

std::string format_out_summary(const std::vector<Tokens>& rows) {
  constexpr int64_t kShown = 10;
  int64_t count = 0;
  int64_t zeros = 0;
  std::string first;
  for (const Tokens& row : rows) {
    for (const int32_t token : row) {
      if (count++ < kShown) first += fmt::format("{:5} ", token);
      zeros += token == 0 ? 1 : 0;
    }
  }
  return fmt::format("Writing {} elements\n{}\nzeroCount = {}\n", count, first, zeros);
}

std::string format_timing_line(const GptjSettings& settings, int64_t row_length, double seconds) {
  const GptjSizes& sizes = settings.sizes;
  return fmt::format(
      "[INFO] request_batch_size {} beam_width {} head_num {} size_per_head {} total_output_len {} "
      "decoder_layers {} vocab_size {} FT-CPP-decoding-beamsearch-time {:.2f} ms\n",
      settings.batch, settings.decoding.beam_width, sizes.heads, sizes.head_dim, row_length, sizes.layers,
      sizes.vocab, seconds * 1000);
}

}  // namespace lockstep
