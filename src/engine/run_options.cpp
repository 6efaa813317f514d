#include "engine/run_options.h"

#include "core/error.h"

namespace lockstep {

std::optional<KvType> kv_type_named(const std::string& name) {
  if (name == "auto") return std::nullopt;
  for (const auto& [known, type] : kKvTypeNames) {
    if (name == known) return type;
  }
  fail("expected auto, fp32, fp16, bf16 or fp8, found \"{}\"", excerpt(name));
}

Device device_named(const std::string& name) {
  if (name == "auto") return Device::Auto;
  if (name == "cuda") return Device::Cuda;
  if (name == "cpu") return Device::Cpu;
  fail("expected auto, cuda or cpu, found \"{}\"", excerpt(name));
}

std::optional<DType> dtype_named(const std::string& name) {
  const std::optional<DType> dtype = parse_dtype(name);
  if (!dtype && name != "auto") fail("expected auto, fp32, fp16 or bf16, found \"{}\"", excerpt(name));
  return dtype;
}

Quantization quantization_named(const std::string& name) {
  const std::optional<Quantization> quantization = parse_quantization(name);
  if (!quantization) fail("expected none, int8, int4 or fp8, found \"{}\"", excerpt(name));
  return *quantization;
}

}  // namespace lockstep
