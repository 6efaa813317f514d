#include "models/loading/placement.h"

#include <algorithm>

namespace lockstep {

std::vector<Placement> place(const Weight& weight, const TensorMap& sources, Range rows) {
  const int64_t step = weight.join == Join::Interleave ? 2 : 1;
  std::vector<Placement> placements;
  int64_t first_row = 0;
  int64_t col = 0;
  for (size_t i = 0; i < weight.segments.size(); ++i) {
    const Segment& segment = weight.segments[i];
    const Block& block = segment.block;
    const int64_t begin = std::max<int64_t>(rows.begin / step - first_row, 0);
    const int64_t end = std::min(rows.end / step - first_row, block.rows.size());
    if (begin < end && !segment.source.absent()) {
      const int64_t row = step == 2 ? static_cast<int64_t>(i) : first_row + begin - rows.begin;
      const Block wanted{{block.rows.begin + begin, block.rows.begin + end}, block.cols};
      placements.push_back({&segment, sources.at(segment.source.name()), wanted, row, step, col});
    }
    if (weight.join == Join::Stack) first_row += block.rows.size();
    if (weight.join == Join::SideBySide) col += block.cols.size();
  }
  return placements;
}

}  // namespace lockstep
