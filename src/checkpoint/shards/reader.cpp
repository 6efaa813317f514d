#include <algorithm>

#include "checkpoint/checksum.h"
#include "checkpoint/folder.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/quantized.h"
#include "checkpoint/shards/shards.h"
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

class RankFile {
 public:
  RankFile(const std::filesystem::path& path, const JsonObject& checksums) : origin_(path.string()) {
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

  TensorPtr tensor(const std::string& name, const Shape& shape, DType dtype,
                   Quantization quantization) const {
    const Tensor::Description description{origin_of(name), shape, dtype};
    if (quantization == Quantization::None) return stored_tensor(description, entry(name), 0);
    return quantized_tensor(description, quantization, entry(name), entry(name + std::string(kScalesSuffix)));
  }

 private:
  std::string origin_of(const std::string& name) const {
    return fmt::format("{} in {}", excerpt(name), origin_);
  }

  const BytesPtr& entry(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) fail("{} is missing", origin_of(name));
    return found->second;
  }

  std::string origin_;
  std::map<std::string, BytesPtr> entries_;
};

Quantization read_quantization(const JsonObject& fields) {
  const std::optional<Quantization> quantization = parse_quantization(fields.text("quantization"));
  if (!quantization || quantization == Quantization::Fp8) fields.refuse("quantization", "none, int8 or int4");
  return *quantization;
}

TensorPtr join_shares(const std::string& name, const JsonObject& fields, const std::vector<RankFile>& files) {
  const Shape shape = fields.integers("shape");
  const auto in_range = [](int64_t size) { return size >= 0 && size <= kMaxDimension; };
  if (shape.size() != 2 || !std::all_of(shape.begin(), shape.end(), in_range))
    fields.refuse("shape", "two sizes");
  const std::optional<DType> dtype = parse_dtype(fields.text("dtype"));
  if (!dtype) fields.refuse("dtype", "fp32, fp16 or bf16");
  const int64_t axis = fields.integer("axis", {}, 0, 1);
  const std::vector<int64_t> shares = fields.integers("shares");
  if (shares.size() != files.size() || !std::all_of(shares.begin(), shares.end(), in_range) ||
      shares[0] == 0) {
    fields.refuse("shares", "a size for each rank");
  }

  std::vector<TensorPtr> parts;
  for (size_t rank = 0; rank < files.size(); ++rank) {
    Shape part = shape;
    part[axis] = shares[rank];
    if (shares[rank] > 0) parts.push_back(files[rank].tensor(name, part, *dtype, read_quantization(fields)));
  }
  return joined(parts, axis == 0 ? Axis::Rows : Axis::Cols);
}

JsonObject verified_content(const JsonObject& manifest) {
  if (manifest.text("format") != kShardFormat) manifest.refuse("format", kShardFormat);
  if (manifest.size("version") != kShardVersion) {
    manifest.refuse("version",
                    fmt::format("{}. Use a newer Lockstep, or convert the model again", kShardVersion));
  }
  JsonObject content = manifest.object("content");
  const std::string found = Checksum::of(content.dump());
  if (found != manifest.text("checksum")) {
    fail("{} is damaged or was edited: its checksum is {}; expected {}", manifest.origin(), found,
         excerpt(manifest.text("checksum")));
  }
  return content;
}

}  // namespace

Checkpoint open_shards(const std::filesystem::path& folder) {
  const std::filesystem::path manifest = folder / kManifestName;
  const JsonObject content = verified_content(JsonObject::read(manifest));
  Checkpoint checkpoint{.config = content.object("config"),
                        .folder = folder,
                        .files = {manifest},
                        .default_tokenizer = content.text("default_tokenizer"),
                        .source = content.text("source", ""),
                        .holds_segments = true,
                        .quantization = read_quantization(content)};
  std::vector<RankFile> files;
  const int64_t ranks = content.integer("ranks", {}, 1, kMaxShardRanks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const std::string name = shard_file_name(rank);
    files.emplace_back(listed_file(manifest, name), content.object("files").object(name));
  }
  const JsonObject tensors = content.object("tensors");
  for (const std::string& name : tensors.keys())
    checkpoint.tensors[name] = join_shares(name, tensors.object(name), files);
  return checkpoint;
}

}  // namespace lockstep
