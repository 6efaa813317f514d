#include "checkpoint/formats/torch_file.h"

#include <algorithm>

#include "checkpoint/formats/pickle.h"
#include "checkpoint/formats/zip.h"
#include "checkpoint/raw_tensor.h"
#include "core/error.h"

namespace lockstep {
namespace {

bool is_row_major(const PickledTensor& pickled) {
  if (pickled.strides.size() != pickled.shape.size()) return false;
  int64_t stride = 1;
  for (size_t axis = pickled.shape.size(); axis-- > 0; stride *= pickled.shape[axis]) {
    if (pickled.shape[axis] > 1 && pickled.strides[axis] != stride) return false;
  }
  return true;
}

// Such as a part of a quantized weight, or a mask.
TensorPtr integer_view_of(const PickledTensor& pickled, const BytesPtr& storage, const std::string& origin) {
  const std::map<std::string, std::string> types = {
      {"CharStorage", "I8"}, {"IntStorage", "I32"}, {"LongStorage", "I64"}};
  const Tensor::Description description{
      origin, pickled.shape, DType::F32,
      fmt::format("is in a {}; expected fp32, fp16 or bf16", excerpt(pickled.storage_type))};
  const auto type = types.find(pickled.storage_type);
  if (type == types.end() || !is_row_major(pickled)) return unreadable_tensor(description);
  const int64_t offset = element_count({pickled.offset, element_bytes(type->second).value()}).value_or(-1);
  return std::make_shared<RawTensor>(description, type->second, storage, offset);
}

TensorPtr view_of(const PickledTensor& pickled, const BytesPtr& storage, const std::string& origin) {
  const std::map<std::string, DType> types = {
      {"FloatStorage", DType::F32}, {"HalfStorage", DType::F16}, {"BFloat16Storage", DType::BF16}};
  const auto type = types.find(pickled.storage_type);
  if (!element_count(pickled.shape))
    fail("{} has the impossible shape {}", origin, shape_text(pickled.shape));
  if (type == types.end()) return integer_view_of(pickled, storage, origin);
  const int64_t element = size_of(type->second);
  if (storage->size() != element_count({pickled.storage_elements, element})) {
    fail("{} has a storage of {} bytes; expected {} elements of {}", origin, storage->size(),
         pickled.storage_elements, name_of(type->second));
  }
  return stored_tensor({origin, pickled.shape, type->second}, storage,
                       element_count({pickled.offset, element}).value_or(-1), pickled.strides);
}

}  // namespace

TensorMap read_torch_file(const BytesPtr& file, const std::string& origin) {
  if (file->head(1) == "\x80") {
    fail(
        "{} is in the format that torch.save wrote before PyTorch 1.6. Save it again with a newer PyTorch: "
        "torch.save(torch.load(path, weights_only=True), path)",
        origin);
  }
  // All members lie in one folder, named after the file as it was first saved.
  std::map<std::string, BytesPtr> members;
  for (const ZipMember& member : read_zip(file, origin)) {
    members[member.name.substr(member.name.find('/') + 1)] = member.bytes;
  }
  const auto member = [&](const std::string& name) {
    const auto found = members.find(name);
    if (found == members.end())
      fail("{} has no member {}, so torch.save did not write it", origin, excerpt(name));
    return found->second;
  };
  if (members.contains("byteorder") && member("byteorder")->head(8) != "little") {
    fail("{} was saved on a big-endian machine; expected little-endian", origin);
  }
  const BytesPtr pickle = member("data.pkl");
  if (pickle->size() > kMaxPickleBytes) {
    fail("{} has a pickle of {} bytes; the limit is {}", origin, pickle->size(), kMaxPickleBytes);
  }

  TensorMap tensors;
  for (const auto& [name, pickled] : parse_state_dict(pickle->head(kMaxPickleBytes), origin)) {
    tensors[name] = view_of(pickled, member("data/" + pickled.storage_key),
                            fmt::format("{} in {}", excerpt(name), origin));
  }
  return tensors;
}

}  // namespace lockstep
