#include "checkpoint/formats/safetensors.h"

#include "read_tensors.h"

void lockstep::fuzz::run(std::string_view input) {
  read_tensors(read_safetensors(memory_bytes(std::string(input)), "fuzz.safetensors"));
}
