#include "engine/run_options.h"

#include <map>

#include "core/error.h"

namespace lockstep {
namespace {

// From the names of PyTorch and vLLM to ours.
std::string short_name(const std::string& type) {
  static const std::map<std::string, std::string> kNames = {{"float32", "fp32"},  {"float", "fp32"},
                                                            {"float16", "fp16"},  {"half", "fp16"},
                                                            {"bfloat16", "bf16"}, {"fp8_e4m3", "fp8"}};
  return kNames.contains(type) ? kNames.at(type) : type;
}

}  // namespace

std::optional<KvType> kv_type_named(const std::string& name) {
  if (name == "auto") return std::nullopt;
  for (const auto& [known, type] : kKvTypeNames) {
    if (short_name(name) == known) return type;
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
  const std::optional<DType> dtype = parse_dtype(short_name(name));
  if (!dtype && name != "auto") fail("expected auto, fp32, fp16 or bf16, found \"{}\"", excerpt(name));
  return dtype;
}

Quantization quantization_named(const std::string& name) {
  const std::optional<Quantization> quantization = parse_quantization(name);
  if (!quantization || quantization == Quantization::Fp4) {
    fail(
        "expected none, int8, int4 or fp8, found \"{}\". A checkpoint that is quantized already, as with AWQ "
        "or GPTQ, needs no such option",
        excerpt(name));
  }
  return *quantization;
}

Speculation speculation_named(const std::string& name) {
  if (name == "auto") return Speculation::Auto;
  if (name == "on") return Speculation::On;
  if (name == "off") return Speculation::Off;
  fail("expected auto, on or off, found \"{}\"", excerpt(name));
}

}  // namespace lockstep
