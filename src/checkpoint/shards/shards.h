#pragma once

#include <functional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/views.h"

// Lockstep's own layout: a safetensors file for each rank, and a manifest. docs/shards.md describes it.
namespace lockstep {

inline constexpr std::string_view kManifestName = "lockstep.json";
inline constexpr std::string_view kShardFormat = "lockstep-shards";
inline constexpr int kShardVersion = 2;
inline constexpr int kMaxShardRanks = 512;
// These follow a quantized tensor's name. The last two are in the first rank's file alone.
inline constexpr const char* kScalesSuffix = "/scales";
inline constexpr const char* kZerosSuffix = "/zeros";
inline constexpr const char* kColumnGroupsSuffix = "/column_groups";
inline constexpr const char* kInputScalesSuffix = "/input_scales";

inline std::string shard_file_name(int64_t rank) { return "rank-" + std::to_string(rank) + ".safetensors"; }

// Checks every header at once, and each tensor's checksum when it is first read.
Checkpoint open_shards(const std::filesystem::path& folder);

struct ShardedTensor {
  std::string name;
  TensorPtr tensor;  // If it is quantized, it stays so.
  DType dtype = DType::F32;
  Axis axis = Axis::Rows;
  // How many rows or columns each rank's file holds, in order. Those that several ranks load are stored once,
  // in the file of the lowest such rank.
  std::vector<int64_t> shares;
};

struct ShardSet {
  JsonObject config;
  std::string default_tokenizer;
  int ranks = 1;
  std::string quantization;  // As in Checkpoint.
  std::vector<ShardedTensor> tensors;
  std::string source;  // The fingerprint of the checkpoint being converted; empty if it is not known.
};

int64_t shard_bytes(const ShardSet& shards);  // Of the ranks' files.

// Writes and syncs the ranks' files, a few megabytes at a time, and returns the manifest's text.
std::string write_shards(const ShardSet& shards, const std::filesystem::path& folder,
                         const std::function<void(int64_t bytes)>& on_written);

}  // namespace lockstep
