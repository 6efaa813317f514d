#pragma once

#include "models/residual_stream.h"

namespace lockstep {

// One rank's part of a model. Every family runs through this layer loop.
class Model {
 public:
  // Declares its weights and buffers to `builder`, whose arenas it then points into.
  Model(Builder& builder, const ModelSpec& spec);
  // Takes those arenas over. Their back end must outlive the model.
  void own(Builder::Arenas arenas) { arenas_ = std::move(arenas); }

  // Fills the first step.outputs rows of logits(). Its calls depend only on the step's counts.
  void forward(Ops& ops, const Step& step, const Caches& caches);
  // fp32 [limits.outputs, this rank's share of the vocabulary].
  Matrix logits() const { return stream_.logits(); }
  // fp32 [limits.rows, width]: the whole residual stream at a stage's edges. All stages but the first read
  // their input in forward(), and all but the last leave their output there.
  Matrix stage_input() const { return stream_.stage_input(); }
  Matrix stage_output() const { return stream_.sum(); }

 private:
  struct Sublayer {
    std::unique_ptr<LayerBlock> block;
    BlockEdges edges;
  };
  struct Layer {
    int index = 0;
    std::vector<Sublayer> sublayers;
  };

  Layer declare_layer(Builder& builder, const LayerSpec& spec, int index);

  Builder::Arenas arenas_;
  ResidualStream stream_;
  std::vector<Layer> layers_;
  const Sublayer* last_feed_forward_ = nullptr;  // If it can skip the rows whose logits are not wanted.
};

}  // namespace lockstep
