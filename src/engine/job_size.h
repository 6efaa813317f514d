#pragma once

#include "engine/decoding/request.h"

namespace lockstep {

// How much work some requests are, counted without running them.
struct JobSize {
  int64_t sequences = 0;
  int64_t prefill_tokens = 0;  // Those that are computed, if shared prefixes are computed once.
  int64_t shared_tokens = 0;   // Those that the prefix cache then gives.
  int64_t output_tokens = 0;
  int64_t scored_tokens = 0;  // Of prompts. Like output tokens, each takes a row of logits.
  int64_t longest_sequence = 0;
  int64_t longest_output = 0;
  double prefill_pairs = 0;  // Of a computed token and one that it attends to.
  // Summed over the output tokens: the length of the sequence then, and the part of it that no other shares.
  double decode_pairs = 0;
  double own_decode_pairs = 0;
};

class JobSizer {
 public:
  // Each sample or beam of the request is taken to give `output_tokens`.
  void add(const Request& request, int64_t output_tokens);
  const JobSize& size() const { return size_; }

 private:
  int64_t shared_length(const Request& request);

  JobSize size_;
  // Hashes of recent prefixes that end a page, each in the entry that its value picks. That stands for a
  // cache of about a million tokens.
  std::vector<uint64_t> prefixes_ = std::vector<uint64_t>(1 << 16);
};

}  // namespace lockstep
