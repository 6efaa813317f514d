#include "checkpoint/formats/npy.h"

#include "read_tensors.h"

void lockstep::fuzz::run(std::string_view input) {
  const BytesPtr bytes = memory_bytes(std::string(input));
  read_tensor(*read_npy(*bytes, bytes, "fuzz.npy"));
}
