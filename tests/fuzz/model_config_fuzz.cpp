#include "checkpoint/layouts/original_mamba.h"
#include "checkpoint/quantizers/scheme.h"
#include "fuzz.h"
#include "models/families/families.h"

void lockstep::fuzz::run(std::string_view input) {
  const JsonObject config = JsonObject::parse(input, "config.json");
  read_quant_scheme(config);
  const Architecture architecture =
      read_architecture(config.has("d_model") ? translate_original_mamba(config) : config);
  if (architecture.info.layers > 64) return;  // More of the same, only slower.
  const int ranks = 1 + static_cast<int>(input.size() % 4);
  check_rank_count(architecture, ranks);
  for (const Weight& weight : list_weights(architecture, {.rank = ranks - 1, .ranks = ranks})) {
    for (const Segment& segment : weight.segments) {
      const Source& source = segment.source;
      const Block& block = segment.block;
      require(0 <= block.rows.begin && block.rows.begin < block.rows.end && block.rows.end <= source.rows() &&
                  0 <= block.cols.begin && block.cols.begin < block.cols.end &&
                  block.cols.end <= source.cols(),
              "each rank's share of a tensor lies within it");
    }
  }
}
