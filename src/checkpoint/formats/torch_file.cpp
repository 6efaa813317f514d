#include "checkpoint/formats/torch_file.h"

#include <algorithm>

#include "checkpoint/formats/pickle.h"
#include "checkpoint/formats/zip.h"
#include "core/error.h"

namespace lockstep {
namespace {

TensorPtr view_of(const PickledTensor& pickled, const BytesPtr& storage, const std::string& origin) {
  const std::map<std::string, DType> types = {
      {"FloatStorage", DType::F32}, {"HalfStorage", DType::F16}, {"BFloat16Storage", DType::BF16}};
  const auto type = types.find(pickled.storage_type);
  if (!element_count(pickled.shape))
    fail("{} has the impossible shape {}", origin, shape_text(pickled.shape));
  if (type == types.end()) {
    return unreadable_tensor(
        {origin, pickled.shape, DType::F32,
         fmt::format("is in a {}; expected fp32, fp16 or bf16", excerpt(pickled.storage_type))});
  }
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
