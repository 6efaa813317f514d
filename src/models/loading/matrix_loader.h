#pragma once

#include "backend/backend.h"
#include "models/weights.h"

namespace lockstep {

// Reads a matrix's segments, joins them and hands them to a back end, a range of rows at a time.
class MatrixLoader {
 public:
  MatrixLoader(Backend& backend, const TensorMap& sources) : backend_(backend), sources_(sources) {}

  void load(const Weight& weight);

 private:
  HostRows read_unquantized(const Weight& weight, Range rows);
  HostRows read_quantized(const Weight& weight, const TensorMap& quantized, Range rows);

  Backend& backend_;
  const TensorMap& sources_;
  // Kept from one range to the next.
  std::vector<std::byte> dense_;
  Levels joined_;
  PackedLevels packed_;
  bool warned_of_experts_ = false;  // A model has thousands, so one warning speaks for all.
};

}  // namespace lockstep
