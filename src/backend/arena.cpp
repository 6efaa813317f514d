#include "backend/arena.h"

#include "core/error.h"

namespace lockstep {
namespace {

constexpr bool kChecked = LOCKSTEP_CHECKED != 0;
constexpr int64_t kAlignment = 256;

}  // namespace

Arena::Arena(DeviceMemory& memory, Memory use, int64_t total_bytes)
    : memory_(&memory), use_(use), total_(total_bytes) {
  if (!kChecked && total_bytes > 0) buffers_.push_back(memory.allocate(total_bytes, use));
}

std::byte* Arena::take(int64_t bytes) {
  const int64_t offset = used_;
  used_ += round_up(bytes, kAlignment);
  if (measuring() || bytes == 0) return nullptr;
  if (used_ > total_) fail("internal error: buffers need {} bytes, but {} were planned", used_, total_);
  if (kChecked) return buffers_.emplace_back(memory_->allocate(bytes, use_)).get();
  return buffers_.front().get() + offset;
}

Matrix Arena::take_matrix(DType dtype, int64_t rows, int64_t cols) {
  const int64_t stride = round_up(cols, 16);
  return {take(rows * stride * size_of(dtype)), dtype, rows, cols, stride};
}

}  // namespace lockstep
