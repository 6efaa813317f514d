#include "backend/gemm_table.h"

#include <bit>

namespace lockstep {

int64_t row_bucket(int64_t rows) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows))); }

std::string_view tuning_kind(const QuantFormat& format) {
  return format.element == Quantization::Fp8 && format != kFp8ByRow ? "fp8-groups" : name_of(format.element);
}

std::optional<QuantFormat> format_of_tuning_kind(std::string_view name) {
  for (const QuantFormat& format :
       {QuantFormat{}, {Quantization::Int8}, {Quantization::Int4}, {Quantization::Fp8}, kFp8ByRow, kMxfp4}) {
    if (tuning_kind(format) == name) return format;
  }
  return std::nullopt;
}

void GemmTable::set(const GemmKey& key, std::string choice) { choices_[key] = std::move(choice); }

const std::string* GemmTable::find(const GemmKey& key) {
  const auto entry = choices_.find(key);
  const bool found = entry != choices_.end();
  (found ? hits_ : misses_).insert(key);
  return found ? &entry->second : nullptr;
}

void GemmTable::reject(const GemmKey& key) {
  choices_.erase(key);
  hits_.erase(key);
  misses_.insert(key);
}

}  // namespace lockstep
