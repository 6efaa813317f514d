#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/checksum.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/quantized.h"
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

// One entry for each tensor that the rank has a share of, followed by one for its scales if it has any.
std::vector<SafetensorsEntry> entries_of(const ShardSet& shards, int rank) {
  std::vector<SafetensorsEntry> entries;
  for (const ShardedTensor& tensor : shards.tensors) {
    if (tensor.shares[rank] == 0) continue;
    const auto [rows, cols] = share_of(tensor, rank);
    if (!is_grouped(tensor.quantization)) {
      entries.push_back({tensor.name, safetensors_name(tensor.dtype), {rows.size(), cols.size()}});
      continue;
    }
    const int64_t groups = group_count(cols.size());
    entries.push_back({tensor.name,
                       tensor.quantization == Quantization::Int8 ? "I8" : "U8",
                       {rows.size(), groups * group_bytes(tensor.quantization)}});
    entries.push_back({tensor.name + std::string(kScalesSuffix), "F16", {rows.size(), groups}});
  }
  return entries;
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
      std::vector<Output> outputs(is_grouped(tensor.quantization) ? 2 : 1);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].offset = entry[i].bytes.begin;
      copy(tensor, share_of(tensor, rank), outputs);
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

  void copy(const ShardedTensor& tensor, const Block& share, std::vector<Output>& outputs) {
    const int64_t cols = share.cols.size();
    const int64_t step = std::max<int64_t>(kBlockElements / cols, 1);
    for (int64_t first = share.rows.begin; first < share.rows.end; first += step) {
      const Block block{{first, std::min(share.rows.end, first + step)}, share.cols};
      const int64_t rows = block.rows.size();
      if (!is_grouped(tensor.quantization)) {
        append(outputs[0], read_dense(*tensor.tensor, block, tensor.dtype).data,
               rows * cols * size_of(tensor.dtype));
        continue;
      }
      const GroupedRows out = grouped_.reserve(tensor.quantization, rows, cols);
      if (!tensor.tensor->read_groups(block, out)) {
        quantize_matrix(read_dense(*tensor.tensor, block, DType::F32), out, tensor.tensor->origin());
      }
      append(outputs[0], out.values, rows * out.stride * group_bytes(tensor.quantization));
      append(outputs[1], out.scales, rows * out.stride * size_of(DType::F16));
    }
  }

  File file_;
  const std::function<void(int64_t)>& on_written_;
  std::vector<std::byte> dense_;
  GroupedBuffer grouped_;
};

Json describe_tensors(const ShardSet& shards) {
  Json tensors;
  for (const ShardedTensor& tensor : shards.tensors) {
    tensors[tensor.name] = {{"shape", {tensor.tensor->rows(), tensor.tensor->cols()}},
                            {"dtype", name_of(tensor.dtype)},
                            {"quantization", name_of(tensor.quantization)},
                            {"axis", tensor.axis == Axis::Rows ? 0 : 1},
                            {"shares", tensor.shares}};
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
                  {"quantization", name_of(shards.quantization)},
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
  if (std::ssize(manifest) > kMaxJsonBytes) {
    fail(
        "a manifest for {} ranks would pass the limit of {}; convert for fewer, since shards run on any rank "
        "count",
        shards.ranks, format_bytes(kMaxJsonBytes));
  }
  return manifest;
}

}  // namespace lockstep
