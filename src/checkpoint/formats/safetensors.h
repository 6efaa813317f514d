#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

struct SafetensorsEntry {
  std::string name;
  std::string dtype;  // As the format spells it: "BF16", "U8".
  Shape shape;
  Range bytes;  // Within the file.
};

struct SafetensorsHeader {
  std::string text;
  std::vector<SafetensorsEntry> entries;  // In file order; they cover the rest of the file exactly.
};

// `origin` names the file in messages.
SafetensorsHeader read_safetensors_header(const Bytes& file, const std::string& origin);
TensorPtr safetensors_tensor(const SafetensorsEntry& entry, const BytesPtr& file, const std::string& origin);
TensorMap read_safetensors(const BytesPtr& file, const std::string& origin);

// Lays the entries out in order, setting their `bytes`. Returns all that precedes the data in the file.
std::string lay_out_safetensors(std::vector<SafetensorsEntry>& entries);

std::string safetensors_name(DType dtype);

}  // namespace lockstep
