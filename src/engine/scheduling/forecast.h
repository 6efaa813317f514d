#pragma once

#include <optional>

#include "engine/scheduling/output_lengths.h"
#include "engine/scheduling/sequence_cache.h"

namespace lockstep {

// How many pages the running sequences will hold at each later step, if no other is admitted. A sequence
// grows by a token a step and frees its pages when it ends: at its longest, or earlier with the chances that
// OutputLengths gives. A wrong forecast costs time, never a result.
class Forecast {
 public:
  // One sample, or all the beams of one search.
  struct Entry {
    const Sequence& sequence;
    int32_t uncomputed;  // The tokens that it must run before its next output.
    PerCache<Claim> claims;
  };

  Forecast(const CacheOptions& cache, int64_t step_tokens, const OutputLengths& lengths);

  // Begins anew, with no sequences. With a `hope`, an output whose limit is too high to say anything is taken
  // to end by that length, or by twice the longest yet seen.
  void clear(std::optional<int32_t> hope = {});
  // Whether that would make any output shorter.
  bool is_hopeful(int32_t hope) const;
  void add(const Entry& entry);

  // Whether the cache will hold a new entry beside the others for as long as it may run. `available` is the
  // number of blocks that no sequence holds now.
  bool has_room_for(const Entry& entry, const PerCache<int32_t>& available) const;
  // Whether so many sequences will end about when a new entry does, that it had better start later.
  // `rivals` is how many like it could run at once, given the pages.
  bool ends_in_a_crowd(const Entry& entry, int64_t rivals) const;
  // The pages that an entry will take, beyond those that it holds, if it runs to its longest.
  int64_t pages_to_come(const Entry& entry, CacheKind kind) const;

 private:
  // The pages held during one span of steps.
  struct Load {
    double mean = 0;
    double variance = 0;
    double most = 0;

    void add(double pages, double chance);
    double likely_peak() const;
  };
  // An entry that may run to its longest.
  struct Ending {
    int64_t steps = 0;
    PerCache<double> pages;  // At that point, times the chance of getting there.
  };

  int32_t last_length(const Sequence& sequence) const;
  int64_t steps_left(const Entry& entry) const;
  double survival(const Sequence& sequence, int64_t length) const;
  template <class Visit>
  bool all_spans(const Entry& entry, Visit visit) const;

  const OutputLengths& lengths_;
  int64_t step_tokens_;
  std::vector<CacheKind> kinds_;  // The model's groups of pages.
  PerCache<int32_t> capacity_;
  int32_t first_guess_;
  std::optional<int32_t> hope_;

  PerCache<int64_t> held_;             // By the entries, now.
  std::vector<PerCache<Load>> loads_;  // For each span.
  std::vector<Ending> endings_;
};

}  // namespace lockstep
