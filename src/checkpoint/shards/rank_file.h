#pragma once

#include "checkpoint/json_object.h"
#include "checkpoint/raw_tensor.h"

namespace lockstep {

// One rank's file of shards. Its header is verified at once, and each entry when it is first read.
class RankFile {
 public:
  RankFile(const std::filesystem::path& path, const JsonObject& checksums);

  std::string origin_of(const std::string& name) const;  // For messages.
  bool has(const std::string& name) const { return entries_.contains(name); }
  const BytesPtr& entry(const std::string& name) const;
  // Throws unless the entry has just this size.
  RawTensorPtr byte_matrix(const std::string& name, int64_t rows, int64_t row_bytes) const;

 private:
  std::string origin_;
  std::map<std::string, BytesPtr> entries_;
};

// The part of a tensor that one file holds.
struct Share {
  const RankFile* file;
  Block block;
};

// `description` has the tensor's format, and this adds what the files say of its columns.
TensorPtr join_quantized_shares(const std::string& name, Tensor::Description description,
                                const std::vector<Share>& shares, int version);

}  // namespace lockstep
