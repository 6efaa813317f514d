#include "models/spec.h"

#include <fmt/core.h>

namespace lockstep {

void ModelSpec::name_ends(const std::string& embedding_module, const std::string& norm_module,
                          const std::string& head_module, bool head_has_bias) {
  embedding = {embedding_module + ".weight", {vocab, width}};
  final_norm = norm_named(norm_module);
  head = Affine::of(head_module, {vocab, width}, head_has_bias);
}

std::vector<BlockFacts> facts_of(const LayerSpec& layer) {
  std::vector<BlockFacts> facts;
  for (const std::optional<BlockSpec>* spec : {&layer.mixer, &layer.feed_forward}) {
    if (!*spec) continue;
    const auto& [before, block, after, multiplier, norms_residual] = **spec;
    facts.push_back(std::visit([](const auto& kind) { return kind.facts(); }, block));
    facts.back().kind += fmt::format(" {} {} {} {}", before.weight.absent(), after.weight.absent(),
                                     multiplier, norms_residual);
  }
  return facts;
}

std::string kind_of(const LayerSpec& layer) {
  std::string kind = layer.parallel ? "parallel" : "";
  for (const BlockFacts& facts : facts_of(layer)) kind += "; " + facts.kind;
  return kind;
}

}  // namespace lockstep
