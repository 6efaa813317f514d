#pragma once

#include "engine/runtime/memory_plan.h"
#include "engine/runtime/profile.h"

namespace lockstep {

// The GEMMs to tune for steps of up to `max_rows` tokens, of which up to `max_outputs` need logits.
std::vector<GemmKey> gemm_keys(const std::vector<MatrixShape>& layer_gemms, const MatrixShape& head,
                               int64_t max_rows, int64_t max_outputs);

struct GemmWinner {
  GemmTiming timing;
  double default_seconds = 0;
};
// `time_all` times every candidate, the default first. The fastest replaces the default only if it stays
// clearly faster over several calls of `time_all`.
GemmWinner confirmed_winner(const std::function<std::vector<GemmTiming>()>& time_all);

// Collective. Tunes for a run with `ranks` tensor ranks. `keys_of` says which GEMMs a rank with a given plan
// will need. Rank 0 does all the timing, and only its profile is filled.
Profile tune_model(World& world, const ModelSource& source, RunOptions options, int ranks,
                   const std::function<std::vector<GemmKey>(const MemoryPlan&)>& keys_of);

}  // namespace lockstep
