#pragma once

#include "models/spec.h"

namespace lockstep {

// What a config means, and how the matrices are stored, apart from any values.
struct Architecture {
  ModelSpec spec;
  ModelInfo info;  // Less what only the tensors tell: the parameter count and the stored types.
  StoredQuantizations quantized;
};

bool can_split(const Architecture& architecture, int ranks);
// Throws, listing the counts that do work, unless can_split().
void check_rank_count(const Architecture& architecture, int ranks);

// A rank's weights, with no memory behind them.
std::vector<Weight> list_weights(const Architecture& architecture, const ModelLayout& layout);

struct ListedSource {
  Source source;
  std::optional<MatrixRole> role;  // Unset for what is kept in fp32.
};
// All that a checkpoint must hold for the model, each once.
std::vector<ListedSource> list_sources(const Architecture& architecture);

}  // namespace lockstep
