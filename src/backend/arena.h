#pragma once

#include <vector>

#include "backend/memory.h"

namespace lockstep {

// Hands out a model's buffers. The same code runs twice: first on a measuring arena, which gives null
// pointers and only adds up sizes for the memory plan, then on one made with that total.
class Arena {
 public:
  Arena() = default;
  Arena(DeviceMemory& memory, Memory use, int64_t total_bytes);

  std::byte* take(int64_t bytes);
  // Rows are padded to a multiple of 16 elements.
  Matrix take_matrix(DType dtype, int64_t rows, int64_t cols);

  bool measuring() const { return memory_ == nullptr; }
  int64_t used_bytes() const { return used_; }

 private:
  DeviceMemory* memory_ = nullptr;
  Memory use_ = Memory::Scratch;
  int64_t total_ = 0;
  int64_t used_ = 0;
  std::vector<Buffer> buffers_;  // One, or in checked builds one per take().
};

}  // namespace lockstep
