#pragma once

#include "protocol/request_parser.h"

namespace lockstep {

// One line of a result file, and what it adds to the job's summary.
struct ResultLine {
  int64_t position = 0;
  std::string text;  // With its newline.
  bool failed = false;
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
};

// What every enveloped result says of its job. It is fixed at the job's first start.
struct JobStamp {
  int64_t created = 0;  // In Unix time.
  std::string model;
};

struct ResultFormat {
  JobStamp stamp;
  const Tokenizer* tokenizer = nullptr;
};

// `results` has one for each of the label's prompts. The same arguments always give the same bytes.
ResultLine format_result(const Label& label, const std::vector<Result>& results, const ResultFormat& format);

}  // namespace lockstep
