#pragma once

#include <map>
#include <tuple>

#include "backend/arena.h"
#include "models/model_info.h"
#include "models/position_tables.h"
#include "models/weights.h"

namespace lockstep {

// A model's constructor asks a Builder for all its weights and buffers. The same constructor thus lists the
// weights (with no back end), sizes the memory plan (with measuring arenas) and takes the memory.
class Builder {
 public:
  struct Arenas {
    Arena weights;
    Arena scratch;
    Arena collective;
  };

  // Computed rather than stored.
  struct PositionTable {
    PositionFormula formula;
    int64_t positions = 0;
    std::byte* data = nullptr;
  };

  Builder(const Backend* backend, const ModelLayout& layout, const StoredQuantizations& stored,
          Arenas& arenas);

  const ModelLayout& layout() const { return layout_; }
  int ranks() const { return layout_.ranks; }
  Range share(int64_t total) const { return split_evenly(total, layout_.ranks, layout_.rank); }
  bool first_stage() const { return layout_.stage == 0; }
  bool last_stage() const { return layout_.stage == layout_.stages - 1; }
  DType activation_dtype() const;

  PackedMatrix matrix(Segments segments, Join join = Join::Stack, MatrixRole role = MatrixRole::Layer,
                      bool may_quantize = true);
  // Each expert's segments make one matrix. They all get one format, and lie evenly spaced. The bias is
  // unset.
  ExpertMatrices expert_matrices(std::vector<Segments> experts, Join join);
  void note_mixture(const MixtureShape& mixture);
  // Cuts rows where their quantization changes, into runs that each make one matrix.
  std::vector<Fused> cut_by_quantization(const Fused& rows) const;
  // Of a layer's matrix. A rank's share of its inputs takes the least room if it is a multiple of this.
  int64_t input_group(const Source& source) const;
  // Null if every segment is absent.
  const float* floats(Segments segments, const FloatForm& form = {});
  // Layers that ask for the same one share it. Null if it would be empty.
  const float* position_table(const PositionFormula& formula, int64_t positions);

  // These three have a row for each token of a step. Layers run one after another, so all that ask for the
  // same name and size get the same memory.
  Matrix activations(const std::string& name, int64_t cols);
  Matrix fp32_activations(const std::string& name, int64_t cols);
  Matrix collective(const std::string& name, DType dtype, int64_t cols);  // One that is summed over ranks.
  // A row for each output of a step.
  Matrix outputs(DType dtype, int64_t cols);

  // These add one layer's share to every page, or to every state slot.
  CacheShare reserve_pages(CacheKind kind, int64_t kv_heads, int64_t head_dim);
  CacheShare reserve_state(int64_t bytes) { return reserve(CacheKind::Slots, bytes); }

  // A Builder that measures the whole of each layer, so that all ranks learn the same from it.
  Builder unsplit(Arenas& measuring) const {
    return {nullptr, {.quantization = layout_.quantization}, stored_, measuring};
  }

  const std::vector<Weight>& weights() const { return weights_; }
  const std::vector<PositionTable>& position_tables() const { return position_tables_; }
  // Of all that has been asked for so far.
  ModelNeeds needs() const;

 private:
  Weight formed(Segments segments, Join join, MatrixRole role, Quantization asked) const;
  int64_t packed_bytes(const MatrixShape& shape) const;
  Segment as_in_a_layer(Segment segment) const;
  Matrix scratch(Arena& arena, const std::string& name, DType dtype, int64_t cols);
  CacheShare reserve(CacheKind kind, int64_t bytes);

  const Backend* backend_;
  ModelLayout layout_;
  const StoredQuantizations& stored_;
  Arenas& arenas_;
  std::vector<Weight> weights_;
  std::vector<PositionTable> position_tables_;
  std::map<std::tuple<std::string, DType, int64_t>, Matrix> scratch_;
  ModelNeeds needs_;
};

}  // namespace lockstep
