#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ceilings.h"
#include "backend/cpu/kernels/delta_rule.h"
#include "backend/cpu/kernels/experts.h"
#include "backend/cpu/kernels/gemm.h"
#include "backend/cpu/kernels/logits.h"
#include "backend/cpu/kernels/mamba.h"
#include "backend/cpu/kernels/norm.h"

namespace lockstep::cpu::LOCKSTEP_PATH {

consteval Kernels kernel_table(const char* name, const char* tuning_name = nullptr) {
  return {.name = name,
          .tuning_name = tuning_name != nullptr ? tuning_name : name,
          .panel_width = kPanelWidth,
          .max_tile_rows = kMaxTileRows,
          .max_integer_tile_rows = kMaxIntegerTileRows,
          .bf16_dot = kBf16Dot,
          .int8_offset = kInt8Offset,
          .tile_rows_for = tile_rows_for,
          .stage_inputs = stage_inputs,
          .multiply_panel = multiply_panel,
          .add_norm = add_norm,
          .sum_of_squares = sum_of_squares,
          .rescale = rescale,
          .gate = gate,
          .router_logits = router_logits,
          .add_scaled = add_scaled,
          .store_keys_and_values = store_keys_and_values,
          .attend = attend,
          .causal_conv = causal_conv,
          .selective_scan = selective_scan,
          .ssd_scan = ssd_scan,
          .delta_scan = delta_scan,
          .largest = largest,
          .summarize = summarize,
          .find_at_least = find_at_least,
          .mass_at_least = mass_at_least,
          .divide = divide,
          .draw = draw,
          .read_memory = read_memory,
          .spin_multiplier = spin_multiplier};
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
