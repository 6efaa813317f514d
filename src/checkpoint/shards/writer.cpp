#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/checksum.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockElements = 4 << 20;

Block share_of(const ShardedTensor& tensor, int rank) {
  const int64_t begin = std::accumulate(tensor.shares.begin(), tensor.shares.begin() + rank, int64_t{0});
  Block block = tensor.tensor->all();
  (tensor.axis == Axis::Rows ? block.rows : block.cols) = {begin, begin + tensor.shares[rank]};
  return block;
}

// In the order in which RankWriter::copy() fills them.
std::vector<SafetensorsEntry> entries_of(const ShardedTensor& tensor, int rank) {
  if (tensor.shares[rank] == 0) return {};
  const auto [rows, cols] = share_of(tensor, rank);
  const StoredQuantization& stored = tensor.tensor->quantization();
  const QuantFormat& format = stored.format;
  if (!format.is_quantized())
    return {{tensor.name, safetensors_name(tensor.dtype), {rows.size(), cols.size()}}};
  const char* type = format.element == Quantization::Int8  ? "I8"
                     : format.element == Quantization::Fp8 ? "F8_E4M3"
                                                           : "U8";
  const Shape groups{rows.size(), stored.groups_of(cols).size()};
  std::vector<SafetensorsEntry> entries = {
      {tensor.name, type, {rows.size(), format.value_bytes(cols.size())}},
      {tensor.name + kScalesSuffix, safetensors_name(format.scale_type), groups}};
  if (format.zero_points) entries.push_back({tensor.name + kZerosSuffix, "I8", groups});
  if (rank == 0 && stored.column_groups)
    entries.push_back({tensor.name + kColumnGroupsSuffix, "I32", {tensor.tensor->cols()}});
  if (rank == 0 && stored.input_scales)
    entries.push_back({tensor.name + kInputScalesSuffix, "F32", {tensor.tensor->cols()}});
  return entries;
}

std::vector<SafetensorsEntry> entries_of(const ShardSet& shards, int rank) {
  std::vector<SafetensorsEntry> entries;
  for (const ShardedTensor& tensor : shards.tensors)
    std::ranges::move(entries_of(tensor, rank), std::back_inserter(entries));
  return entries;
}

// Leaves each row only these of its groups.
void keep_groups(Levels& levels, Range groups) {
  for (std::vector<float>* values : {&levels.scales, &levels.zeros}) {
    for (int64_t i = 0; i < levels.rows * groups.size(); ++i)
      (*values)[i] = (*values)[i / groups.size() * levels.groups + groups.begin + i % groups.size()];
  }
  levels.resize(levels.rows, levels.cols, groups.size());
}

class RankWriter {
 public:
  RankWriter(const std::filesystem::path& path, const std::function<void(int64_t)>& on_written)
      : file_(File::create(path)), on_written_(on_written) {}

  // Returns the file's part of the manifest.
  Json write(const ShardSet& shards, int rank) {
    std::vector<SafetensorsEntry> entries = entries_of(shards, rank);
    const std::string header = lay_out_safetensors(entries);
    file_.write(header);
    on_written_(std::ssize(header));

    Json checksums = Json::object();
    auto entry = entries.begin();
    for (const ShardedTensor& tensor : shards.tensors) {
      if (tensor.shares[rank] == 0) continue;
      std::vector<Output> outputs(entries_of(tensor, rank).size());
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].offset = entry[i].bytes.begin;
      copy(tensor, rank, outputs);
      for (const Output& output : outputs) checksums[entry++->name] = output.checksum.text();
    }
    file_.sync();
    return {{"header", Checksum::of(std::string_view(header).substr(sizeof(uint64_t)))},
            {"tensors", checksums}};
  }

 private:
  struct Output {
    int64_t offset = 0;
    Checksum checksum;
  };

  void append(Output& output, const void* data, int64_t bytes) {
    file_.write_at(output.offset, data, bytes);
    output.checksum.add(data, bytes);
    output.offset += bytes;
    on_written_(bytes);
  }

  Matrix read_dense(const Tensor& tensor, const Block& block, DType dtype) {
    dense_.resize(std::max<size_t>(dense_.size(), block.rows.size() * block.cols.size() * size_of(dtype)));
    const Matrix out = host_matrix(dense_.data(), dtype, block.rows.size(), block.cols.size());
    tensor.read(block, out);
    require_finite(out, tensor.origin());
    return out;
  }

  template <class Element>
  void append(Output& output, const std::vector<Element>& values) {
    append(output, values.data(), std::ssize(values) * sizeof(Element));
  }

  void copy(const ShardedTensor& tensor, int rank, std::vector<Output>& outputs) {
    const StoredQuantization& stored = tensor.tensor->quantization();
    const Block share = share_of(tensor, rank);
    const int64_t cols = share.cols.size();
    const int64_t step = std::max<int64_t>({kBlockElements / cols, stored.least_block_rows, 1});
    for (int64_t first = share.rows.begin; first < share.rows.end; first += step) {
      const Block block{{first, std::min(share.rows.end, first + step)}, share.cols};
      if (!stored.format.is_quantized()) {
        append(outputs[0], read_dense(*tensor.tensor, block, tensor.dtype).data,
               block.rows.size() * cols * size_of(tensor.dtype));
        continue;
      }
      Levels levels = tensor.tensor->read_levels(block);
      keep_groups(levels, stored.groups_of(share.cols));
      packed_.pack(stored.format, levels);
      append(outputs[0], packed_.values);
      append(outputs[1], packed_.scales);
      if (stored.format.zero_points) append(outputs[2], packed_.zeros);
    }
    if (rank == 0 && stored.column_groups)
      append(outputs[stored.format.zero_points ? 3 : 2], *stored.column_groups);
    if (rank == 0 && stored.input_scales) append(outputs.back(), *stored.input_scales);
  }

  File file_;
  const std::function<void(int64_t)>& on_written_;
  std::vector<std::byte> dense_;
  PackedLevels packed_;
};

Json describe_tensors(const ShardSet& shards) {
  Json tensors;
  for (const ShardedTensor& tensor : shards.tensors) {
    const QuantFormat& format = tensor.tensor->quantization().format;
    Json& fields = tensors[tensor.name];
    fields = {{"shape", {tensor.tensor->rows(), tensor.tensor->cols()}},
              {"dtype", name_of(tensor.dtype)},
              {"quantization", name_of(format.element)},
              {"axis", tensor.axis == Axis::Rows ? 0 : 1},
              {"shares", tensor.shares}};
    if (format.is_quantized())
      fields.update({{"group", format.group},
                     {"scale_dtype", name_of(format.scale_type)},
                     {"zero_points", format.zero_points}});
  }
  return tensors;
}

}  // namespace

int64_t shard_bytes(const ShardSet& shards) {
  int64_t bytes = 0;
  for (int rank = 0; rank < shards.ranks; ++rank) {
    std::vector<SafetensorsEntry> entries = entries_of(shards, rank);
    const std::string header = lay_out_safetensors(entries);
    bytes += entries.empty() ? std::ssize(header) : entries.back().bytes.end;
  }
  return bytes;
}

std::string write_shards(const ShardSet& shards, const std::filesystem::path& folder,
                         const std::function<void(int64_t bytes)>& on_written) {
  Json content = {{"ranks", shards.ranks},
                  {"quantization", shards.quantization},
                  {"default_tokenizer", shards.default_tokenizer},
                  {"source", shards.source},
                  {"config", shards.config.json()},
                  {"tensors", describe_tensors(shards)}};
  for (int rank = 0; rank < shards.ranks; ++rank) {
    const std::string name = shard_file_name(rank);
    content["files"][name] = RankWriter(folder / name, on_written).write(shards, rank);
  }
  const std::string checksum = Checksum::of(JsonObject::of(content, "the manifest").dump());
  std::string manifest = json_line({{"format", kShardFormat},
                                    {"version", kShardVersion},
                                    {"checksum", checksum},
                                    {"content", content}}) +
                         "\n";
  if (std::ssize(manifest) > kMaxListingBytes) {
    fail(
        "a manifest for {} ranks would pass the limit of {}; convert for fewer, since shards run on any rank "
        "count",
        shards.ranks, format_bytes(kMaxListingBytes));
  }
  return manifest;
}

}  // namespace lockstep
