#include "checkpoint/formats/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoint/json_object.h"
#include "checkpoint/raw_tensor.h"
#include "core/error.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

static_assert(std::endian::native == std::endian::little, "every checkpoint format is little-endian");

constexpr int64_t kLengthBytes = 8;

SafetensorsEntry parse_entry(const JsonObject& header, const std::string& name, int64_t data_begin) {
  const JsonObject fields = header.object(name);
  SafetensorsEntry entry{name, fields.text("dtype"), fields.integers("shape")};
  const std::optional<int64_t> count = element_count(entry.shape);
  if (!count) fields.refuse("shape", "the sizes of a tensor");
  const std::vector<int64_t> offsets = fields.integers("data_offsets");
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[0] > offsets[1] || offsets[1] > int64_t{1} << 60) {
    fields.refuse("data_offsets", "[begin, end]");
  }
  entry.bytes = {data_begin + offsets[0], data_begin + offsets[1]};
  const std::optional<int64_t> element = element_bytes(entry.dtype);
  if (element && *count * *element != entry.bytes.size()) {
    fail("{}: {} has {} bytes; expected {} for {} of shape {}", header.origin(), excerpt(name),
         entry.bytes.size(), *count * *element, entry.dtype, shape_text(entry.shape));
  }
  return entry;
}

}  // namespace

SafetensorsHeader read_safetensors_header(const Bytes& file, const std::string& origin) {
  const int64_t size = file.size();
  if (size < kLengthBytes) fail("{} is cut short: it has {} bytes", origin, size);
  uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file: its header would have {} bytes, and the limit is {}", origin, length,
         kMaxHeaderBytes);
  }
  const int64_t data_begin = kLengthBytes + static_cast<int64_t>(length);
  if (size < data_begin) fail("{} is cut short: expected over {} bytes, found {}", origin, data_begin, size);

  SafetensorsHeader header{std::string(length, ' ')};
  file.read(kLengthBytes, header.text.data(), std::ssize(header.text));
  const JsonObject json = JsonObject::parse(header.text, origin);
  for (const std::string& name : json.keys()) {
    if (name != "__metadata__") header.entries.push_back(parse_entry(json, name, data_begin));
  }
  std::sort(header.entries.begin(), header.entries.end(), [](const auto& a, const auto& b) {
    return std::pair(a.bytes.begin, a.bytes.end) < std::pair(b.bytes.begin, b.bytes.end);
  });
  int64_t end = data_begin;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.bytes.begin != end) {
      fail("{}: {} begins at byte {}; expected {}", origin, excerpt(entry.name), entry.bytes.begin, end);
    }
    end = entry.bytes.end;
  }
  if (size != end) {
    fail("{} is {}: expected {} bytes, found {}", origin, size < end ? "cut short" : "too long", end, size);
  }
  return header;
}

TensorPtr safetensors_tensor(const SafetensorsEntry& entry, const BytesPtr& file, const std::string& origin) {
  Tensor::Description description{fmt::format("{} in {}", excerpt(entry.name), origin), entry.shape};
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    description.dtype = dtype;
    if (entry.dtype == safetensors_name(dtype)) return stored_tensor(description, file, entry.bytes.begin);
  }
  description.defect = fmt::format("has type {}; expected F32, F16 or BF16", excerpt(entry.dtype));
  if (!element_bytes(entry.dtype)) return unreadable_tensor(description);
  return std::make_shared<RawTensor>(description, entry.dtype, file, entry.bytes.begin);
}

TensorMap read_safetensors(const BytesPtr& file, const std::string& origin) {
  TensorMap tensors;
  for (const SafetensorsEntry& entry : read_safetensors_header(*file, origin).entries) {
    tensors[entry.name] = safetensors_tensor(entry, file, origin);
  }
  return tensors;
}

std::string lay_out_safetensors(std::vector<SafetensorsEntry>& entries) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (SafetensorsEntry& entry : entries) {
    entry.bytes = {end, end + *element_count(entry.shape) * *element_bytes(entry.dtype)};
    end = entry.bytes.end;
    header[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.bytes.begin, end}}};
  }
  std::string json = header.dump();
  const int64_t length = round_up(std::ssize(json), kLengthBytes);
  json.resize(length, ' ');
  for (SafetensorsEntry& entry : entries) {
    entry.bytes = {entry.bytes.begin + kLengthBytes + length, entry.bytes.end + kLengthBytes + length};
  }
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json;
}

std::string safetensors_name(DType dtype) {
  if (dtype == DType::F32) return "F32";
  return dtype == DType::F16 ? "F16" : "BF16";
}

}  // namespace lockstep
