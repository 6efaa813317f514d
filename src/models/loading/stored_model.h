#pragma once

#include "checkpoint/checkpoint.h"
#include "models/architecture.h"
#include "models/loading/model_source.h"

namespace lockstep {

// A checkpoint that is known to hold a tensor of the right shape for each weight that its config calls for.
struct StoredModel {
  Checkpoint checkpoint;
  Architecture architecture;  // Its info includes the parameter count and the stored types.
  TensorMap sources;          // By Source::name(). Each is a matrix [Source::rows(), Source::cols()].
};

StoredModel open_stored_model(const std::filesystem::path& folder, const OpenOptions& options);

}  // namespace lockstep
