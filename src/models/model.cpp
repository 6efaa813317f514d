#include "models/model.h"

#include <set>

#include "models/layers/parallel.h"

namespace lockstep {
namespace {

// A parallel layer has one.
std::vector<const BlockSpec*> blocks_of(const LayerSpec& layer) {
  std::vector<const BlockSpec*> blocks;
  if (layer.mixer) blocks.push_back(&*layer.mixer);
  if (layer.feed_forward && !layer.parallel) blocks.push_back(&*layer.feed_forward);
  return blocks;
}

std::unique_ptr<LayerBlock> build_block(Builder& builder, const LayerSpec& layer, const BlockSpec& spec) {
  if (!layer.parallel) return std::visit([&](const auto& kind) { return kind.build(builder); }, spec.block);
  const BlockSpec& mlp = layer.feed_forward.value();
  return build_parallel(builder, std::get<AttentionSpec>(spec.block), mlp.norm_before,
                        std::get<MlpSpec>(mlp.block));
}

// Layers of one kind still call different kernels if a checkpoint quantizes them differently.
std::string kind_as_stored(const Builder& builder, const LayerSpec& layer) {
  Builder::Arenas measuring;
  Builder probe = builder.unsplit(measuring);
  for (const BlockSpec* block : blocks_of(layer)) {
    const Segments projection = build_block(probe, layer, *block)->output_projection().weights;
    if (!projection.empty()) probe.matrix(projection, Join::SideBySide);
  }
  std::string kind = kind_of(layer);
  for (const Weight& weight : probe.weights())
    kind += "; " + describe(weight.shape.format) + (weight.input_order.empty() ? "" : ", ordered");
  return kind;
}

}  // namespace

Model::Model(Builder& builder, const ModelSpec& spec) : stream_(builder, spec) {
  const ModelLayout& layout = builder.layout();
  const Range own = split_evenly(std::ssize(spec.layers), layout.stages, layout.stage);
  std::set<std::string> kinds;
  for (int index = own.begin; index < own.end; ++index) {
    if (layout.stand_in && !kinds.insert(kind_as_stored(builder, spec.layers[index])).second) continue;
    layers_.push_back(declare_layer(builder, spec.layers[index], index));
  }
  // In a stand-in the last layer speaks for all of its kind, so it must meet the largest steps.
  const std::vector<Sublayer>& last = layers_.back().sublayers;
  if (builder.last_stage() && !layout.stand_in && last.size() == 2 && last[0].edges.deferred_width == 0) {
    last_feed_forward_ = &last[1];
    stream_.reserve_for_wanted_rows(builder);
  }
}

Model::Layer Model::declare_layer(Builder& builder, const LayerSpec& spec, int index) {
  const std::vector<const BlockSpec*> blocks = blocks_of(spec);
  Layer layer{index, std::vector<Sublayer>(blocks.size())};
  for (size_t i = 0; i < blocks.size(); ++i) {
    layer.sublayers[i].edges.before = Norm::of(builder, blocks[i]->norm_before);
    layer.sublayers[i].block = build_block(builder, spec, *blocks[i]);
  }
  // A preset's random weights are seeded by their place in this order, so changing it changes their results.
  for (size_t i = 0; i < blocks.size(); ++i)
    stream_.connect(builder, *blocks[i], layer.sublayers[i].block->output_projection(),
                    layer.sublayers[i].edges);
  return layer;
}

void Model::forward(Ops& ops, const Step& step, const Caches& caches) {
  const Pass pass{ops, step, caches};
  stream_.begin(pass);
  for (const Layer& layer : layers_) {
    ops.begin_layer(layer.index);
    for (const Sublayer& sublayer : layer.sublayers) {
      if (&sublayer == last_feed_forward_ && step.outputs < step.rows)
        return stream_.end_on_wanted_rows(pass, *sublayer.block, sublayer.edges);
      stream_.add(pass, *sublayer.block, sublayer.edges);
    }
  }
  stream_.end(pass);
}

}  // namespace lockstep
