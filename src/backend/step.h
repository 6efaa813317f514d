#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

inline constexpr int kPageTokens = 16;

// Consecutive tokens of one sequence within a batch: a whole prompt, a chunk of one, or one decoded token.
struct Run {
  int32_t first_row = 0;
  int32_t length = 0;
  // The position of its first token. At 0 the sequence is new, and whatever its slot holds is ignored.
  int32_t position = 0;
  // Where its recurrent state lives. No two runs of a batch share a slot.
  int32_t slot = 0;
  // Position p's keys and values are in page pages[first_page + p / kPageTokens]. Runs may share pages that
  // none of them writes. What a page holds past the sequence's end is arbitrary, and may be NaN.
  int32_t first_page = 0;
  // Likewise for the layers with a window. Pages that no token of the run can see are not listed, so this may
  // be negative.
  int32_t first_window_page = 0;
  int32_t is_long = 0;  // 1 if its sequence rotates by AttentionArgs::long_rotary_table.
};

// The first position that a token attends to. A window counts the token itself, and 0 stands for none.
constexpr int64_t first_visible(int64_t position, int64_t window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// A token id that stands for the winner of request `index` in the most recent Sampler::sample(). It lets the
// host start a step before the previous one's tokens have come back.
constexpr int32_t sampled_token(int32_t index) { return -1 - index; }

// One step's input, in host memory: a flat, unpadded list of tokens, one row each.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<Run> runs;             // In row order, covering all rows.
  std::vector<int32_t> pages;        // Empty for a model without attention.
  std::vector<int32_t> output_rows;  // The rows whose logits are wanted, ascending. May be empty.
};

// The most that any step asks of a back end, which sizes its own buffers from this.
struct StepLimits {
  int64_t rows = 0;
  int64_t runs = 0;
  int64_t outputs = 0;
  int64_t samples = 0;
  int64_t positions = 0;     // The longest sequence.
  int64_t page_entries = 0;  // Batch::pages.size().
};

// A batch as ops see it, in device memory. To replay a step with other contents a back end may pad `rows`
// and `outputs`, within StepLimits; what marks padding in the arrays is its own affair.
struct Step {
  int64_t rows = 0;
  int64_t run_count = 0;
  int64_t outputs = 0;
  const int32_t* tokens = nullptr;       // [rows]
  const int32_t* row_runs = nullptr;     // [rows]: the index of each row's run.
  const Run* runs = nullptr;             // [run_count]
  const int32_t* pages = nullptr;        // As Batch::pages.
  const int32_t* output_rows = nullptr;  // [outputs]
};

}  // namespace lockstep
