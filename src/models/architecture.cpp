#include "models/architecture.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "models/model.h"

namespace lockstep {
namespace {

bool can_split_block(const BlockFacts& block, int ranks) {
  return block.split_count % ranks == 0 || ranks <= block.most_unequal_shares;
}

}  // namespace

bool can_split(const Architecture& architecture, int ranks) {
  if (ranks < 1 || ranks > architecture.spec.vocab) return false;
  return std::ranges::all_of(architecture.spec.layers, [&](const LayerSpec& layer) {
    return std::ranges::all_of(facts_of(layer),
                               [&](const BlockFacts& block) { return can_split_block(block, ranks); });
  });
}

void check_rank_count(const Architecture& architecture, int ranks) {
  if (can_split(architecture, ranks)) return;
  std::set<std::string> obstacles;
  if (ranks > architecture.spec.vocab) obstacles.insert(fmt::format("{} tokens", architecture.spec.vocab));
  for (const LayerSpec& layer : architecture.spec.layers) {
    for (const BlockFacts& block : facts_of(layer)) {
      if (ranks < 1 || !can_split_block(block, ranks))
        obstacles.insert(fmt::format("{} {}", block.split_count, block.split_unit));
    }
  }
  std::vector<int> counts;
  for (int count = 1; count <= 128; ++count) {
    if (can_split(architecture, count)) counts.push_back(count);
  }
  fail("this {} model cannot be split over {} ranks: it has {}. Rank counts that work: {}",
       architecture.info.family, ranks, fmt::join(obstacles, " and "), fmt::join(counts, ", "));
}

std::vector<Weight> list_weights(const Architecture& architecture, const ModelLayout& layout) {
  Builder::Arenas measuring;
  Builder builder(nullptr, layout, architecture.quantized, measuring);
  const Model declared(builder, architecture.spec);
  return builder.weights();
}

std::vector<ListedSource> list_sources(const Architecture& architecture) {
  std::vector<ListedSource> sources;
  std::set<std::string> names;
  for (const Weight& weight : list_weights(architecture, {})) {
    for (const Segment& segment : weight.segments) {
      if (!segment.source.absent() && names.insert(segment.source.name()).second)
        sources.push_back({segment.source, weight.floats ? std::nullopt : std::optional(weight.role)});
    }
  }
  return sources;
}

}  // namespace lockstep
