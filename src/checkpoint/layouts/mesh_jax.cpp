#include "checkpoint/layouts/mesh_jax.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/folder.h"
#include "checkpoint/formats/npy.h"
#include "checkpoint/formats/zip.h"
#include "checkpoint/views.h"
#include "core/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Each shard lists the embedding's 2 arrays, 10 for each layer, the head's 4, and then a step counter.
constexpr size_t kArraysBefore = 2;
constexpr size_t kArraysPerLayer = 10;
constexpr size_t kArraysAfter = 4;

using Arrays = std::vector<TensorPtr>;

int64_t count_pieces(const fs::path& shard) {
  const std::vector<std::string> names = names_in(shard);
  return std::count_if(names.begin(), names.end(), [](const std::string& name) {
    return name.ends_with(".npz") && name.find_first_not_of("0123456789") == name.size() - 4;
  });
}

Arrays read_shard(const fs::path& shard, int64_t pieces, std::vector<fs::path>& files) {
  Arrays arrays;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const fs::path& path = files.emplace_back(shard / fmt::format("{}.npz", piece));
    for (const ZipMember& member : read_zip(file_bytes(path), path.string())) {
      arrays.push_back(read_npy(*member.unverified, member.bytes,
                                fmt::format("{} in {}", excerpt(member.name), path.string())));
    }
  }
  return arrays;
}

class Shards {
 public:
  Shards(const fs::path& folder, std::vector<fs::path>& files) {
    const auto path = [&](int64_t shard) { return folder / fmt::format("shard_{}", shard); };
    int64_t pieces = 1;
    for (int64_t shard = 0; fs::is_directory(path(shard)); ++shard)
      pieces = std::max(pieces, count_pieces(path(shard)));
    shards_.push_back(read_shard(path(0), pieces, files));
    const Arrays first = shards_[0];
    const size_t fixed = kArraysBefore + kArraysAfter;
    if (first.size() < fixed + kArraysPerLayer || (first.size() - fixed) % kArraysPerLayer > 1) {
      fail(
          "{} holds {} arrays; expected 10 for each layer and 7 more. A piece is missing, or this is not the "
          "slim "
          "checkpoint",
          path(0).string(), first.size());
    }
    layers_ = (first.size() - fixed) / kArraysPerLayer;

    // q is [width, width], split evenly by columns, so the shape of one part gives the number of shards.
    const Tensor& q = *first[kArraysBefore];
    if (q.shape().size() != 2 || q.cols() == 0 || q.rows() % q.cols() != 0) {
      fail("{} has shape {}; expected [width, width / shards]", q.origin(), shape_text(q.shape()));
    }
    for (int64_t shard = 1; shard < q.rows() / q.cols(); ++shard) {
      shards_.push_back(read_shard(path(shard), pieces, files));
      if (shards_.back().size() != first.size()) {
        fail("{} holds {} arrays; expected {}, as in shard_0", path(shard).string(), shards_.back().size(),
             first.size());
      }
    }
  }

  int64_t count() const { return std::ssize(shards_); }
  size_t layers() const { return layers_; }
  int64_t rows_of(size_t index) const { return shards_[0][index]->rows(); }

  // Joins every shard's array number `index` along `axis`. `shape` is that of one shard's array.
  TensorPtr split(size_t index, const Shape& shape, Axis axis) const {
    return joined(copies(index, shape), axis);
  }

  // A bias or norm weight of which every shard has a copy. mesh-transformer-jax uses some from shard 0 alone,
  // so the other copies keep their initial zeros or ones: the result is shard 0's. It sums the rest over the
  // shards, so their copies stay equal: the result is shard 0's times the shard count.
  TensorPtr replicated(size_t index, int64_t size) const {
    const Arrays arrays = copies(index, {size});
    if (arrays.size() == 1) return arrays[0];
    return edited(arrays[0], [arrays](const Block& block, std::vector<float>& values) {
      const std::vector<float> second = arrays[1]->read_floats(arrays[1]->all());
      for (size_t shard = 2; shard < arrays.size(); ++shard) {
        if (arrays[shard]->read_floats(arrays[shard]->all()) == second) continue;
        fail("{} differs from {}; expected equal copies", arrays[shard]->origin(), arrays[1]->origin());
      }
      const auto all_are = [&](float value) {
        return std::count(second.begin(), second.end(), value) == std::ssize(second);
      };
      if (all_are(0) || all_are(1)) return;
      for (int64_t i = 0; i < block.rows.size(); ++i) values[i] *= static_cast<float>(arrays.size());
    });
  }

 private:
  Arrays copies(size_t index, const Shape& shape) const {
    Arrays arrays;
    for (const Arrays& shard : shards_) arrays.emplace_back(shard[index])->expect_shape(shape);
    return arrays;
  }

  std::vector<Arrays> shards_;
  size_t layers_ = 0;
};

TensorPtr with_bias_in_each_row(const TensorPtr& matrix, const TensorPtr& bias) {
  return edited(matrix, [bias](const Block& block, std::vector<float>& values) {
    const std::vector<float> row = bias->read_floats({block.cols, {0, 1}});
    for (size_t first = 0; first < values.size(); first += row.size()) {
      for (size_t col = 0; col < row.size(); ++col) values[first + col] += row[col];
    }
  });
}

JsonObject attention_config(const fs::path& folder, const std::optional<JsonObject>& fallback,
                            int64_t width) {
  if (fs::exists(folder / "config.json")) return JsonObject::read(folder / "config.json");
  if (fallback) return *fallback;
  constexpr int64_t kGptj6bWidth = 4096;
  if (width != kGptj6bWidth) {
    fail(R"({} does not record its attention, and is {} wide, not {} as GPT-J-6B. )"
         R"(Put a config.json such as {{"n_head": 16, "rotary_dim": 64}} in it)",
         folder.string(), width, kGptj6bWidth);
  }
  return JsonObject::parse(R"({"n_head": 16, "rotary_dim": 64})", folder.string());
}

}  // namespace

Checkpoint open_mesh_jax(const fs::path& folder, const std::optional<JsonObject>& fallback) {
  std::vector<fs::path> files;
  const Shards shards(folder, files);
  const int64_t width = shards.rows_of(0);
  // The sizes of one shard's part, not of the whole model.
  const int64_t heads_width = width / shards.count();
  const int64_t vocab = shards.rows_of(1);
  const int64_t mlp = shards.rows_of(kArraysBefore + 4);

  TensorMap tensors;
  const auto split_outputs = [&](size_t index, int64_t outputs) {
    return transposed(shards.split(index, {width, outputs}, Axis::Cols));
  };
  const auto split_inputs = [&](size_t index, int64_t inputs) {
    return transposed(shards.split(index, {inputs, width}, Axis::Rows));
  };
  tensors["transformer.wte.weight"] =
      with_bias_in_each_row(shards.split(1, {vocab, width}, Axis::Rows), shards.replicated(0, width));

  // The layers are stored in the order of their numbers as text: 0, 1, 10, 11, 2.
  std::vector<std::string> numbers(shards.layers());
  for (size_t layer = 0; layer < numbers.size(); ++layer) numbers[layer] = std::to_string(layer);
  std::sort(numbers.begin(), numbers.end());
  size_t i = kArraysBefore;
  for (const std::string& number : numbers) {
    const std::string at = fmt::format("transformer.h.{}.", number);
    tensors[at + "attn.q_proj.weight"] = split_outputs(i, heads_width);
    tensors[at + "attn.v_proj.weight"] = split_outputs(i + 1, heads_width);
    tensors[at + "attn.k_proj.weight"] = split_outputs(i + 2, heads_width);
    tensors[at + "attn.out_proj.weight"] = split_inputs(i + 3, heads_width);
    tensors[at + "mlp.fc_in.bias"] = shards.split(i + 4, {mlp}, Axis::Rows);
    tensors[at + "mlp.fc_in.weight"] = split_outputs(i + 5, mlp);
    tensors[at + "mlp.fc_out.bias"] = shards.replicated(i + 6, width);
    tensors[at + "mlp.fc_out.weight"] = split_inputs(i + 7, mlp);
    tensors[at + "ln_1.bias"] = shards.replicated(i + 8, width);
    tensors[at + "ln_1.weight"] = shards.replicated(i + 9, width);
    i += kArraysPerLayer;
  }
  tensors["lm_head.bias"] = shards.split(i, {vocab}, Axis::Rows);
  tensors["lm_head.weight"] = split_outputs(i + 1, vocab);
  tensors["transformer.ln_f.bias"] = shards.replicated(i + 2, width);
  tensors["transformer.ln_f.weight"] = shards.replicated(i + 3, width);

  const JsonObject config = attention_config(folder, fallback, width)
                                .with("model_type", "gptj")
                                .with("n_embd", width)
                                .with("n_inner", mlp * shards.count())
                                .with("n_layer", shards.layers())
                                .with("vocab_size", vocab * shards.count());
  return {config, tensors, folder, files, usual_tokenizer(config)};
}

}  // namespace lockstep
