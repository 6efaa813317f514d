#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

struct ZipMember {
  std::string name;
  BytesPtr bytes;       // The first read checks the whole member's CRC.
  BytesPtr unverified;  // The same bytes with no CRC check, to read a header without reading the rest.
};

// The members of an archive, in order. Weights are read in slices, so none may be compressed.
std::vector<ZipMember> read_zip(const BytesPtr& file, const std::string& origin);

}  // namespace lockstep
