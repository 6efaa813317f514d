#include "models/int4_rules.h"

namespace lockstep {
namespace {

void add_rules(LayerSpec& layer, bool is_at_an_end) {
  auto* attention = layer.find_attention();
  auto* mlp = layer.feed_forward ? std::get_if<MlpSpec>(&layer.feed_forward->block) : nullptr;
  const std::string values = attention != nullptr ? attention->v.weight.name() : "";
  if (attention != nullptr) {
    attention->v.weight.int4.keeps_8_bits = true;
    attention->q.weight.int4 = attention->k.weight.int4 =
        attention->gate.weight.int4 = {.reads_like = values};
    // In a parallel block it is one matrix with the MLP's last.
    attention->out.weight.int4.keeps_8_bits = is_at_an_end && layer.parallel;
  }
  if (mlp == nullptr) return;
  mlp->gate.weight.int4 = mlp->up.weight.int4 = {.keeps_8_bits = is_at_an_end, .reads_like = values};
  const bool shares_norm = layer.parallel && layer.feed_forward->norm_before.weight.absent();
  const Source& norm = (shares_norm ? layer.mixer : layer.feed_forward).value().norm_before.weight;
  mlp->down.weight.int4 = {.keeps_8_bits = is_at_an_end,
                           .fed_by = {mlp->up.weight.name()},
                           .norm = norm.name(),
                           .norm_offset = norm.offset};
  if (is_gate(mlp->activation)) mlp->down.weight.int4.fed_by.push_back(mlp->gate.weight.name());
}

}  // namespace

void add_int4_rules(ModelSpec& model) {
  // With fewer layers, the two at the ends would be too much of the model.
  constexpr size_t kLeastLayersForEnds = 6;
  const size_t count = model.layers.size();
  for (size_t i = 0; i < count; ++i)
    add_rules(model.layers[i], count >= kLeastLayersForEnds && (i == 0 || i + 1 == count));
}

}  // namespace lockstep
