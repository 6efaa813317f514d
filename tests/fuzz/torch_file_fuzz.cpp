#include "checkpoint/formats/torch_file.h"

#include "read_tensors.h"

void lockstep::fuzz::run(std::string_view input) {
  read_tensors(read_torch_file(memory_bytes(std::string(input)), "fuzz.bin"));
}
