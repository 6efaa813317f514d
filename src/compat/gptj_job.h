#pragma once

#include <filesystem>

#include "compat/gptj_ini.h"
#include "compat/gptj_rules.h"

namespace lockstep {

// FasterTransformer's own ini if the working folder is its build folder, else the one that Lockstep ships.
std::filesystem::path default_gptj_ini();

// The batch that an ini and the CSV files beside it describe.
class GptjJob {
 public:
  GptjJob(const Ini& ini, const GptjSettings& settings);

  const std::vector<Request>& requests() const { return requests_; }
  const GptjRules& rules() const { return rules_; }
  int64_t longest_prompt() const { return longest_prompt_; }
  int64_t row_length() const { return longest_prompt_ + requests_[0].decoding.max_tokens; }

  // One row per request and beam: the prompt, the output, then end_id up to row_length(). Throws if one
  // failed.
  std::vector<Tokens> rows(const std::vector<Result>& results) const;

 private:
  std::vector<Request> requests_;
  GptjRules rules_;
  int64_t longest_prompt_ = 0;  // 0 without start_ids.csv: rows then begin with start_id, which is not shown.
  int32_t end_token_;
};

// The content of the file `out`.
std::string format_out_file(const std::vector<Tokens>& rows);

// FasterTransformer's lines on stdout: those on the output, and the last.
std::string format_out_summary(const std::vector<Tokens>& rows);
std::string format_timing_line(const GptjSettings& settings, int64_t row_length, double seconds);

}  // namespace lockstep
