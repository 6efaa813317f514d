#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/sampling.h"
#include "core/matrix.h"

// Sampling takes two kernels. The first boils a row of logits down to a summary of a few hundred bytes, and
// the second decides from the summaries of all ranks, so that ranks exchange summaries and not logits.
namespace lockstep::cuda {

inline constexpr int kMaxListedTopK = 128;

// A token that is still in the running.
struct Contender {
  float value = 0;  // What filters and alternatives rank by.
  float draw = 0;   // What the winner has the largest of.
  float logit = 0;
  int32_t token = 0;
  int32_t copies = 0;  // Tokens with this value that it stands for; it has the largest draw among them.
};

// Followed by `contenders` and then `alternatives` Contenders, as SummaryLayout counts them.
struct Summary {
  float largest = 0;
  float exp_sum = 0;  // Of exp(logit - largest).
  int32_t contender_count = 0;
  int32_t finite = 0;
};

struct SummaryLayout {
  int32_t contenders = 1;
  int32_t alternatives = 0;

  constexpr int64_t bytes() const {
    return static_cast<int64_t>(sizeof(Summary) + (contenders + alternatives) * sizeof(Contender));
  }
};

struct SampleTask {
  SampleRequest request;
  int32_t result = 0;  // Where its result goes, and where its alternatives do.
  int32_t first_alternative = 0;
};

struct SummarizeParams {
  const SampleTask* tasks = nullptr;
  int32_t task_count = 0;
  const LogitEdit* edits = nullptr;
  Matrix logits;
  int32_t first_token = 0;
  // Without whole rows only top-k of at most kMaxListedTopK can be filtered, and nothing can be ranked.
  bool whole_rows = false;
  float* scratch = nullptr;  // [scratch_rows, logits.cols]
  int32_t scratch_rows = 0;
  SummaryLayout layout;
  std::byte* summaries = nullptr;  // [task]
};

struct DecideParams {
  const SampleTask* tasks = nullptr;
  int32_t task_count = 0;
  const std::byte* summaries = nullptr;  // [part, task]
  int32_t parts = 1;
  SummaryLayout layout;
  Candidate* candidates = nullptr;  // Results, then alternatives.
  int32_t* sampled = nullptr;       // The results' tokens, for the next step.
};

void summarize_logits(const Queue& queue, const SummarizeParams& params);
void decide(const Queue& queue, const DecideParams& params);

}  // namespace lockstep::cuda
