#include "checkpoint/shards/rank_file.h"

#include <algorithm>

#include "checkpoint/checksum.h"
#include "checkpoint/formats/safetensors.h"
#include "core/error.h"

namespace lockstep {
namespace {

// One entry of a rank's file. The first read verifies all of it, which also brings it into the page cache.
class VerifiedEntry final : public Bytes {
 public:
  VerifiedEntry(BytesPtr file, Range range, std::string checksum, std::string origin)
      : file_(std::move(file)), range_(range), checksum_(std::move(checksum)), origin_(std::move(origin)) {}

  int64_t size() const override { return range_.size(); }
  void read(int64_t offset, void* data, int64_t bytes) const override {
    if (!verified_) verify();
    file_->read(range_.begin + offset, data, bytes);
  }

 private:
  void verify() const {
    const int64_t step = std::min<int64_t>(size(), 256 << 10);
    const auto block = std::make_unique_for_overwrite<std::byte[]>(step);
    Checksum found;
    for (int64_t offset = range_.begin; offset < range_.end; offset += step) {
      const int64_t bytes = std::min(step, range_.end - offset);
      file_->read(offset, block.get(), bytes);
      found.add(block.get(), bytes);
    }
    if (found.text() != checksum_) {
      fail("{} is damaged: its checksum is {}; expected {}", origin_, found.text(), excerpt(checksum_));
    }
    verified_ = true;
  }

  BytesPtr file_;
  Range range_;
  std::string checksum_;
  std::string origin_;
  mutable bool verified_ = false;
};

}  // namespace

RankFile::RankFile(const std::filesystem::path& path, const JsonObject& checksums) : origin_(path.string()) {
  const BytesPtr file = file_bytes(path);
  const SafetensorsHeader header = read_safetensors_header(*file, origin_);
  if (Checksum::of(header.text) != checksums.text("header")) {
    fail("{} is damaged or from another conversion: its header's checksum is {}; expected {}", origin_,
         Checksum::of(header.text), excerpt(checksums.text("header")));
  }
  const JsonObject tensors = checksums.object("tensors");
  for (const SafetensorsEntry& entry : header.entries) {
    entries_[entry.name] =
        std::make_shared<VerifiedEntry>(file, entry.bytes, tensors.text(entry.name), origin_of(entry.name));
  }
}

std::string RankFile::origin_of(const std::string& name) const {
  return fmt::format("{} in {}", excerpt(name), origin_);
}

const BytesPtr& RankFile::entry(const std::string& name) const {
  if (!has(name)) fail("{} is missing", origin_of(name));
  return entries_.at(name);
}

RawTensorPtr RankFile::byte_matrix(const std::string& name, int64_t rows, int64_t row_bytes) const {
  if (entry(name)->size() != rows * row_bytes)
    fail("{} has {} bytes; expected {} rows of {}", origin_of(name), entry(name)->size(), rows, row_bytes);
  return std::make_shared<RawTensor>(
      Tensor::Description{origin_of(name), {rows, row_bytes}, {}, "is no weight"}, "U8", entry(name), 0);
}

}  // namespace lockstep
