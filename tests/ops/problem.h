#pragma once

#include "ops/rig.h"

// One op with its inputs and reference results, which can then be run in any arrangement of steps.
namespace lockstep::test {

// The token counts of some sequences. A problem's rows are those tokens, one sequence after another.
using Lengths = std::vector<int>;
int64_t total(const Lengths& lengths);
std::vector<int> positions_of(const Lengths& lengths);
// Which sequences' runs are Run::is_long.
inline bool is_long(size_t sequence) { return sequence % 2 == 1; }

// A matrix with a row for each token.
struct Operand {
  std::string name;
  DType dtype = DType::F32;
  Values before;
  std::optional<Expected> after;  // If unset, the op must leave it as it is...
  bool scratch = false;           // ...unless this is set.
  Memory use = Memory::Scratch;
};
Operand output(std::string name, DType dtype, Expected expected, Memory use = Memory::Scratch);

// What a problem can ask for while it uploads its weights.
struct Stage {
  Rig& rig;
  std::function<CacheView(int64_t entry_bytes)> pages;
  std::function<CacheView(int64_t entry_bytes)> slots;
};
using Apply = std::function<void(Ops&, const Step&, const std::vector<Matrix>& operands)>;

struct Problem {
  Lengths lengths;
  Workload workload;            // The limits are filled in later.
  std::vector<int32_t> tokens;  // May be empty.
  int shared_prefix = 0;        // Later sequences take this many tokens from the first one's pages.
  int64_t window = 0;           // Runs list only the pages that it lets them see.
  std::vector<Operand> operands;
  std::function<Apply(Stage&)> set_up;
};

// For each step, how many tokens of each sequence it takes.
using Schedule = std::vector<Lengths>;
Schedule all_at_once(const Lengths& lengths);
Schedule one_by_one(const Lengths& lengths);
Schedule in_chunks(const Lengths& lengths, const std::vector<int>& sizes);  // Takes the sizes in turn.
// Prompts; then the rest of some prompts beside decoded tokens; then two steps that only decode.
Schedule as_served(const Lengths& lengths);

struct Arrangement {
  Schedule schedule;                // as_served() if empty.
  Layout layout = Layout::Aligned;  // Far applies to the last operand.
  bool far_cache = false;
  bool replayable = false;
};

struct Outcome {
  std::vector<Values> results;  // Of each operand that has an `after`.
  std::string faults;           // Empty if all is well.
};

// Prepares the rig's back end, so it takes a fresh one.
Outcome solve(Rig& rig, const Problem& problem, const Arrangement& arrangement = {});
std::string faults(const Target& target, const Problem& problem, const Arrangement& arrangement = {},
                   const BackendOptions& options = {});
std::string difference(const Outcome& found, const Outcome& wanted);

}  // namespace lockstep::test
