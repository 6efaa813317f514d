// Within an archive the CRC would turn away nearly every changed pickle, so this goes around it.

#include "checkpoint/formats/pickle.h"

#include "read_tensors.h"

void lockstep::fuzz::run(std::string_view input) {
  static const BytesPtr storage = memory_bytes(std::string(4096, '\1'));
  for (const auto& [name, pickled] : parse_state_dict(input, "fuzz.pkl")) {
    read_tensor(*stored_tensor({name, pickled.shape, DType::F16}, storage, pickled.offset, pickled.strides));
  }
}
