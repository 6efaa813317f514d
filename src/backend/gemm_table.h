#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "backend/ops.h"

namespace lockstep {

// Steps have any number of rows, so one entry serves all counts up to a power of two.
int64_t row_bucket(int64_t rows);

// Formats that are multiplied in the same ways share their tuning, whatever their groups and scales. These
// are the names of such kinds: that of their element, but "fp8-groups" for any FP8 other than kFp8ByRow.
std::string_view tuning_kind(const QuantFormat& format);
std::optional<QuantFormat> format_of_tuning_kind(std::string_view name);  // Any one of that kind.

struct GemmKey {
  int64_t rows = 0;  // A row_bucket().
  MatrixShape weight;

  auto identity() const { return std::tuple(rows, weight.rows, weight.cols, tuning_kind(weight.format)); }
  auto operator<=>(const GemmKey& other) const { return identity() <=> other.identity(); }
  bool operator==(const GemmKey& other) const { return identity() == other.identity(); }
};

// One way to run a GEMM. Only the back end that timed it can read `choice`, which has no white space.
struct GemmTiming {
  std::string choice;
  double seconds = 0;
};

// The tuned choices for one back end, and which of them a run has asked for.
class GemmTable {
 public:
  void set(const GemmKey& key, std::string choice);
  // Null on a miss. Allocates only the first time that it sees a key.
  const std::string* find(const GemmKey& key);
  // For an entry that the back end cannot use: it counts as a miss from now on.
  void reject(const GemmKey& key);

  const std::map<GemmKey, std::string>& choices() const { return choices_; }
  const std::set<GemmKey>& hits() const { return hits_; }
  const std::set<GemmKey>& misses() const { return misses_; }

 private:
  std::map<GemmKey, std::string> choices_;
  std::set<GemmKey> hits_;
  std::set<GemmKey> misses_;
};

}  // namespace lockstep
