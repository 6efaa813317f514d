#include "backend/cpu/host_memory.h"

#include <sys/mman.h>

#include <new>

#include "core/error.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr std::align_val_t kAlignment{256};

}  // namespace

Buffer allocate_host(int64_t bytes) {
  if (bytes < kHugePage) {
    return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
            [](std::byte* data) { operator delete(data, kAlignment); }};
  }
  const int64_t length = round_up(bytes, kHugePage) + kHugePage;
  void* mapping =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail_errno("allocate", format_bytes(static_cast<double>(bytes)));
  madvise(mapping, length, MADV_HUGEPAGE);  // Only advice: a kernel without huge pages refuses it.
  return {reinterpret_cast<std::byte*>(round_up(reinterpret_cast<intptr_t>(mapping), kHugePage)),
          [mapping, length](std::byte*) { munmap(mapping, length); }};
}

}  // namespace lockstep::cpu
