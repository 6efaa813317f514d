#pragma once

#include "backend/memory.h"

namespace lockstep::cpu {

// Committed only as it is touched, and in huge pages if it is large.
Buffer allocate_host(int64_t bytes);

// A separate block of memory for each thread.
class ThreadScratch {
 public:
  ThreadScratch() = default;
  ThreadScratch(int threads, int64_t bytes_each)
      : stride_(round_up(bytes_each, 256)), buffer_(allocate_host(threads * stride_)) {}

  float* floats(int thread) const { return reinterpret_cast<float*>(buffer_.get() + thread * stride_); }

 private:
  int64_t stride_ = 0;
  Buffer buffer_;
};

}  // namespace lockstep::cpu
