#pragma once

#include "protocol/outcome.h"
#include "protocol/request_parser.h"

namespace lockstep {

// One line of a result file, and what it adds to the job's summary.
struct ResultLine {
  int64_t place = 0;  // Among the job's results.
  std::string text;   // With its newline.
  Outcome outcome;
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

// `results` has one for each of the label's prompts or continuations. The same arguments always give the same
// bytes.
ResultLine format_result(const Label& label, const std::vector<Result>& results, const ResultFormat& format);

}  // namespace lockstep
