#include <algorithm>
#include <numeric>

#include "checkpoint/checksum.h"
#include "checkpoint/folder.h"
#include "checkpoint/shards/rank_file.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"

namespace lockstep {
namespace {

DType read_dtype(const JsonObject& fields, const std::string& key,
                 const std::optional<std::string>& fallback = {}) {
  const std::optional<DType> dtype = parse_dtype(fields.text(key, fallback));
  if (!dtype) fields.refuse(key, "fp32, fp16 or bf16");
  return *dtype;
}

// The keys that version 1 lacks default to the one format that it had.
QuantFormat read_format(const JsonObject& fields) {
  const std::optional<Quantization> element = parse_quantization(fields.text("quantization"));
  if (!element) fields.refuse("quantization", "none, int8, int4, fp8 or fp4");
  const QuantFormat format{*element, fields.integer("group", kChunkCols, 0, kMaxDimension),
                           read_dtype(fields, "scale_dtype", "fp16"), fields.flag("zero_points", false)};
  if (format.group % kChunkCols != 0) fields.refuse("group", fmt::format("a multiple of {}", kChunkCols));
  if (format.zero_points && (format.element == Quantization::Fp8 || format.element == Quantization::Fp4))
    fields.refuse("zero_points", "false for fp8 and fp4");
  return format;
}

TensorPtr join_shares(const std::string& name, const JsonObject& fields, const std::vector<RankFile>& files,
                      int version) {
  const Shape shape = fields.integers("shape");
  const auto in_range = [](int64_t size) { return size >= 0 && size <= kMaxDimension; };
  if (shape.size() != 2 || !std::all_of(shape.begin(), shape.end(), in_range) || shape[0] * shape[1] == 0)
    fields.refuse("shape", "two sizes");
  const DType dtype = read_dtype(fields, "dtype");
  const int64_t axis = fields.integer("axis", {}, 0, 1);
  const std::vector<int64_t> sizes = fields.integers("shares");
  if (sizes.size() != files.size() || !std::all_of(sizes.begin(), sizes.end(), in_range) || sizes[0] == 0 ||
      std::reduce(sizes.begin(), sizes.end()) != shape[axis]) {
    fields.refuse("shares", "a size for each rank, which add up to the tensor's");
  }
  std::vector<Share> shares;
  Block block{{0, shape[0]}, {0, shape[1]}};
  Range& along = axis == 0 ? block.rows : block.cols;
  along = {};
  for (size_t rank = 0; rank < files.size(); ++rank) {
    along = {along.end, along.end + sizes[rank]};
    if (sizes[rank] > 0) shares.push_back({&files[rank], block});
  }

  if (const QuantFormat format = read_format(fields); format.is_quantized()) {
    return join_quantized_shares(
        name, {.origin = files[0].origin_of(name), .shape = shape, .dtype = dtype, .quantization = {format}},
        shares, version);
  }
  std::vector<TensorPtr> parts;
  parts.reserve(shares.size());
  for (const auto& [file, part] : shares)
    parts.push_back(stored_tensor({file->origin_of(name), {part.rows.size(), part.cols.size()}, dtype},
                                  file->entry(name), 0));
  return joined(parts, axis == 0 ? Axis::Rows : Axis::Cols);
}

JsonObject verified_content(const JsonObject& manifest) {
  if (manifest.text("format") != kShardFormat) manifest.refuse("format", kShardFormat);
  if (manifest.size("version") > kShardVersion) {
    manifest.refuse("version",
                    fmt::format("1 to {}. Use a newer Lockstep, or convert the model again", kShardVersion));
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
  const JsonObject fields = JsonObject::read(manifest, kMaxListingBytes);
  const JsonObject content = verified_content(fields);
  Checkpoint checkpoint{.config = content.object("config"),
                        .folder = folder,
                        .files = {manifest},
                        .default_tokenizer = content.text("default_tokenizer"),
                        .source = content.text("source", ""),
                        .holds_segments = true,
                        .quantization = excerpt(content.text("quantization"))};
  std::vector<RankFile> files;
  const int64_t ranks = content.integer("ranks", {}, 1, kMaxShardRanks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const std::string name = shard_file_name(rank);
    files.emplace_back(listed_file(manifest, name), content.object("files").object(name));
  }
  const JsonObject tensors = content.object("tensors");
  for (const std::string& name : tensors.keys())
    checkpoint.tensors[name] =
        join_shares(name, tensors.object(name), files, static_cast<int>(fields.size("version")));
  return checkpoint;
}

}  // namespace lockstep
