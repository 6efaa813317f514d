#pragma once

#include "checkpoint/checkpoint.h"
#include "models/architecture.h"
#include "models/loading/model_source.h"

namespace lockstep {

// A checkpoint whose tensors have been checked against its config's weight table.
struct StoredModel {
  Checkpoint checkpoint;
  Architecture architecture;  // With all of its info.
  TensorMap sources;          // By Source::name(), each [rows(), cols()].
};

StoredModel open_stored_model(const std::filesystem::path& folder, const OpenOptions& options);

}  // namespace lockstep
