#pragma once

#include <optional>
#include <variant>

#include "models/layers/attention.h"
#include "models/layers/delta_net.h"
#include "models/layers/experts.h"
#include "models/layers/mamba.h"
#include "models/layers/mlp.h"

// A model as data: sizes, options and tensor names. A family makes one from a config, and Model runs it.

namespace lockstep {

// x += norm_after(block(norm_before(x))) * multiplier
struct BlockSpec {
  Affine norm_before;  // Optional.
  std::variant<AttentionSpec, MambaSpec, Mamba2Spec, DeltaNetSpec, MlpSpec, ExpertsSpec> block;
  Affine norm_after;  // Optional.
  float multiplier = 1;
  // x first becomes norm_before(x). A model that norms each block's sum is a stack of such blocks, in which
  // each has the norm of the one before.
  bool norms_residual = false;
};

// It has a mixer, a feed-forward or both.
struct LayerSpec {
  std::optional<BlockSpec> mixer;         // Passes information between tokens.
  std::optional<BlockSpec> feed_forward;  // Works on each token alone.
  // Attention and an MLP that read the same x, and whose outputs are added. The mixer's norm_after and
  // multiplier apply to that sum, and its norm_before serves the MLP too if that has none.
  bool parallel = false;

  // For a layer that is known to have them.
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer.value().block); }
  MlpSpec& mlp() { return std::get<MlpSpec>(feed_forward.value().block); }
  // Null if the layer has none.
  AttentionSpec* find_attention() { return mixer ? std::get_if<AttentionSpec>(&mixer->block) : nullptr; }
  const AttentionSpec* find_attention() const {
    return mixer ? std::get_if<AttentionSpec>(&mixer->block) : nullptr;
  }
};

struct ModelSpec {
  int64_t width = 0;
  int64_t vocab = 0;
  int64_t max_positions = 0;  // 0 for no limit.
  NormKind norm = NormKind::Layer;
  float epsilon = 0;
  bool tied_head = false;
  // A few of the head's inputs are hundreds of times the rest, and would magnify the rounding of its weights.
  bool head_has_outliers = false;
  bool overflows_fp16 = false;  // Its activations do, however its weights are stored.

  // In the order in which they apply. All but the embedding, the layers and the head are optional.
  Source embedding;
  Source project_in;  // To `width`, from an embedding of another width.
  float embedding_multiplier = 1;
  Source positions;
  Affine embedding_norm;
  std::vector<LayerSpec> layers;
  Affine final_norm;
  Source project_out;  // Back to the embedding's width.
  Affine head;
  float logit_cap = 0;  // As LinearArgs::cap.

  // Names the tensors around the layers, by their modules. Call it once `width` and `vocab` are set.
  void name_ends(const std::string& embedding_module, const std::string& norm_module,
                 const std::string& head_module, bool head_has_bias = false);
  // A norm of the residual stream. A LayerNorm has a bias, and an RMS norm has none.
  Affine norm_named(const std::string& module) const {
    return Affine::of(module, {width}, norm == NormKind::Layer);
  }
};

// Of the layer's blocks, in order.
std::vector<BlockFacts> facts_of(const LayerSpec& layer);
// Equal for layers that differ only in their weights' values, and so call the same kernels.
std::string kind_of(const LayerSpec& layer);

}  // namespace lockstep
