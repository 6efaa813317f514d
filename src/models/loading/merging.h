#pragma once

#include <set>

#include "checkpoint/checkpoint.h"
#include "models/architecture.h"
#include "models/loading/adapter.h"

namespace lockstep {

// Applies an adapter to a model's tensors. It makes views, so a rank reads and merges only its own slices.
class AdapterMerger {
 public:
  // Adds the adapter's files to the checkpoint's, and changes its config where the adapter enlarges the
  // vocabulary or parts a tied head from the embedding. `embedding` is the stored one, or null in a plan.
  AdapterMerger(const std::filesystem::path& folder, Checkpoint& checkpoint, const ModelSpec& spec,
                const TensorPtr& embedding);

  // The whole tensor that takes the place of the source's, or null.
  TensorPtr replacement_of(const Source& source);
  // `matrix` is [source.rows(), source.cols()].
  TensorPtr updated(const TensorPtr& matrix, const Source& source);
  // Throws if the adapter has a tensor that neither of those was asked for.
  void require_all_used(const Checkpoint& checkpoint) const;

 private:
  void untie(Checkpoint& checkpoint, const ModelSpec& spec, const TensorPtr& embedding);

  Adapter adapter_;
  std::set<std::string> used_;
};

}  // namespace lockstep
