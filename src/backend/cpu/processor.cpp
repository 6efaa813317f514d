#include "backend/cpu/processor.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace lockstep::cpu {
namespace {

// The first processor's value for `key`, or nothing.
std::string cpu_info(std::string_view key) {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos && line.substr(0, line.find_first_of("\t:")) == key)
      return line.substr(colon + 2);
  }
  return "";
}

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) usable.push_back(&kAvx512Bf16Kernels);
  if (vnni) usable.push_back(&kAvx512VnniKernels);
  if (avx512) usable.push_back(&kAvx512Kernels);
  if (avx2) usable.push_back(&kAvx2Kernels);
#endif
  usable.push_back(&kPortableKernels);
  return usable;
}

std::string processor_name() {
  const std::string name = cpu_info("model name");
  return name.empty() ? "CPU" : name.substr(0, name.find_last_not_of(' ') + 1);
}

std::string processor_identity() {
  std::string identity = processor_name();
  for (const char* key : {"cpu family", "model", "CPU implementer", "CPU part"}) {
    if (const std::string value = cpu_info(key); !value.empty()) identity += "-" + value;
  }
  std::ranges::replace(identity, ' ', '-');
  return identity;
}

// Arm's C library reports none, and a virtual machine may report that of every chiplet together.
int64_t last_level_cache_bytes() {
  return std::clamp<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), int64_t{32} << 20, int64_t{128} << 20);
}

}  // namespace lockstep::cpu
