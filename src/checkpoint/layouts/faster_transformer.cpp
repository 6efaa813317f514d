#include "checkpoint/layouts/faster_transformer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/folder.h"
#include "checkpoint/formats/ini.h"
#include "checkpoint/views.h"
#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

enum class Family { GptJ, Gpt2, GptNeoX };

struct Description {
  Family family = Family::GptJ;
  DType dtype = DType::F32;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t vocab = 0;
  int64_t layers = 0;
};

// A folder can hold more files than a process may keep open, so they share one descriptor.
class RawFile final : public Bytes {
 public:
  RawFile(fs::path path, std::shared_ptr<std::optional<File>> open)
      : path_(std::move(path)), size_(static_cast<int64_t>(fs::file_size(path_))), open_(std::move(open)) {}

  int64_t size() const override { return size_; }
  void read(int64_t offset, void* data, int64_t bytes) const override {
    if (!*open_ || (*open_)->path().native() != path_.native()) *open_ = File::open_for_reading(path_);
    (*open_)->read_at(offset, data, bytes);
  }

 private:
  fs::path path_;
  int64_t size_;
  std::shared_ptr<std::optional<File>> open_;
};

TensorPtr times(const TensorPtr& tensor, int64_t factor) {
  return edited(tensor, [factor](const Block& /*block*/, std::vector<float>& values) {
    for (float& value : values) value *= static_cast<float>(factor);
  });
}

// Gives the folder's files their Hugging Face names and shapes. The files hold matrices as [inputs, outputs].
class Translator {
 public:
  Translator(Checkpoint& checkpoint, const Description& model)
      : checkpoint_(checkpoint), model_(model), ranks_(count_ranks(checkpoint.folder)) {
    if (model.heads % ranks_ != 0 || model.mlp_width % ranks_ != 0) {
      fail("{} is split for {} ranks, which must divide the {} heads and the MLP's width, {}",
           checkpoint.folder.string(), ranks_, model.heads, model.mlp_width);
    }
    const fs::path spare = path_of(fmt::format("layers.{}.input_layernorm.weight", model.layers));
    if (fs::exists(spare)) {
      fail("{} has no place in the {}-layer model that {} describes", spare.string(), model.layers,
           checkpoint.config.origin());
    }
  }

  void gptj() {
    embedding_and_norm("transformer.wte", "transformer.ln_f");
    put("lm_head.weight", whole("lm_head.weight", {model_.vocab, model_.width}));
    put("lm_head.bias", whole("lm_head.bias", {model_.vocab}));
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const std::string from = fmt::format("layers.{}.", layer);
      const std::string to = fmt::format("transformer.h.{}.", layer);
      norm(to + "ln_1", from + "input_layernorm");
      const std::vector<TensorPtr> qkv = qkv_weights(from);
      put(to + "attn.q_proj.weight", transposed(qkv[0]));
      put(to + "attn.k_proj.weight", transposed(qkv[1]));
      put(to + "attn.v_proj.weight", transposed(qkv[2]));
      put(to + "attn.out_proj.weight", transposed(attention_out(from)));
      mlp(to + "mlp.fc_in", to + "mlp.fc_out", from);
      put(to + "mlp.fc_out.bias", vector(from + "mlp.dense_4h_to_h.bias"));
    }
  }

  void gpt2() {
    embedding_and_norm("transformer.wte", "transformer.ln_f");
    put("transformer.wpe.weight", whole("wpe", {checkpoint_.config.size("n_positions"), model_.width}));
    if (fs::exists(path_of("lm_head.weight"))) {
      put("lm_head.weight", whole("lm_head.weight", {model_.vocab, model_.width}));
      checkpoint_.config = checkpoint_.config.with("tie_word_embeddings", "false");
    }
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const std::string from = fmt::format("layers.{}.", layer);
      const std::string to = fmt::format("transformer.h.{}.", layer);
      norm(to + "ln_1", from + "input_layernorm");
      norm(to + "ln_2", from + "post_attention_layernorm");
      put(to + "attn.c_attn.weight", joined(qkv_weights(from), Axis::Cols));
      put(to + "attn.c_attn.bias", joined(qkv_biases(from), Axis::Rows));
      put(to + "attn.c_proj.weight", attention_out(from));
      put(to + "attn.c_proj.bias", vector(from + "attention.dense.bias"));
      mlp(to + "mlp.c_fc", to + "mlp.c_proj", from);
      put(to + "mlp.c_proj.bias", vector(from + "mlp.dense_4h_to_h.bias"));
    }
  }

  void gpt_neox() {
    embedding_and_norm("gpt_neox.embed_in", "gpt_neox.final_layer_norm");
    put("embed_out.weight", whole("lm_head.weight", {model_.vocab, model_.width}));
    const bool parallel = checkpoint_.config.flag("use_parallel_residual", true);
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const std::string from = fmt::format("layers.{}.", layer);
      const std::string to = "gpt_neox." + from;
      norm(to + "input_layernorm", from + "input_layernorm");
      norm(to + "post_attention_layernorm", from + "post_attention_layernorm");
      std::vector<TensorPtr> qkv = qkv_weights(from);
      for (TensorPtr& matrix : qkv) matrix = transposed(matrix);
      put(to + "attention.query_key_value.weight", head_by_head(qkv));
      put(to + "attention.query_key_value.bias", head_by_head(qkv_biases(from)));
      put(to + "attention.dense.weight", transposed(attention_out(from)));
      mlp(to + "mlp.dense_h_to_4h", to + "mlp.dense_4h_to_h", from);
      // Attention's and the MLP's output biases are stored divided by the rank count. With a parallel
      // residual only their sum is stored, so attention gets the sum and the MLP gets zeros.
      const TensorPtr first = vector(from + (parallel ? "mlp.attention.bias.sum" : "attention.dense.bias"));
      put(to + "attention.dense.bias", times(first, ranks_));
      put(to + "mlp.dense_4h_to_h.bias",
          parallel ? times(first, 0) : times(vector(from + "mlp.dense_4h_to_h.bias"), ranks_));
    }
  }

 private:
  // Trusts a folder name such as 2-gpu over counting files, so that a missing rank's file is reported as
  // missing and not taken for a smaller rank count.
  static int64_t count_ranks(const fs::path& folder) {
    if (const std::optional<int> ranks = ranks_in_name(fs::canonical(folder).filename().string()))
      return *ranks;
    int64_t ranks = 1;
    while (fs::exists(folder / fmt::format("model.layers.0.attention.dense.weight.{}.bin", ranks))) ++ranks;
    return ranks;
  }

  fs::path path_of(const std::string& name) const {
    return checkpoint_.folder / fmt::format("model.{}.bin", name);
  }
  void put(const std::string& name, TensorPtr tensor) { checkpoint_.tensors[name] = std::move(tensor); }

  TensorPtr whole(const std::string& name, const Shape& shape) {
    const fs::path& path = checkpoint_.files.emplace_back(path_of(name));
    require_file(path);
    const auto file = std::make_shared<RawFile>(path, open_file_);
    const int64_t expected = element_count(shape).value_or(0) * size_of(model_.dtype);
    if (file->size() != expected) {
      fail("{} has {} bytes; expected {}, for {} of shape {} by {}", path.string(), file->size(), expected,
           name_of(model_.dtype), shape_text(shape), checkpoint_.config.origin());
    }
    return stored_tensor({path.string(), shape, model_.dtype}, file, 0);
  }

  TensorPtr vector(const std::string& name) { return whole(name, {model_.width}); }

  std::vector<TensorPtr> per_rank(const std::string& name, const Shape& shape) {
    std::vector<TensorPtr> parts(ranks_);
    for (int64_t rank = 0; rank < ranks_; ++rank)
      parts[rank] = whole(fmt::format("{}.{}", name, rank), shape);
    return parts;
  }

  // Each rank's file holds its heads of q, then of k, then of v. Returns the whole q, k and v.
  std::vector<TensorPtr> thirds(const std::vector<TensorPtr>& files, Axis axis) const {
    const int64_t size = model_.width / ranks_;
    std::vector<TensorPtr> qkv;
    for (int64_t third = 0; third < 3; ++third) {
      std::vector<TensorPtr> parts = files;
      for (TensorPtr& part : parts) part = sliced(part, axis, {third * size, (third + 1) * size});
      qkv.push_back(joined(parts, axis));
    }
    return qkv;
  }

  std::vector<TensorPtr> qkv_weights(const std::string& layer) {
    return thirds(
        per_rank(layer + "attention.query_key_value.weight", {model_.width, 3 * model_.width / ranks_}),
        Axis::Cols);
  }

  std::vector<TensorPtr> qkv_biases(const std::string& layer) {
    return thirds(per_rank(layer + "attention.query_key_value.bias", {3 * model_.width / ranks_}),
                  Axis::Rows);
  }

  // Fuses q, k and v in GPT-NeoX's order: head 0's q, k and v, then head 1's, and so on.
  TensorPtr head_by_head(const std::vector<TensorPtr>& qkv) const {
    std::vector<TensorPtr> parts;
    for (int64_t head = 0; head < model_.heads; ++head) {
      for (const TensorPtr& third : qkv)
        parts.push_back(sliced(third, Axis::Rows, split_evenly(model_.width, model_.heads, head)));
    }
    return joined(parts, Axis::Rows);
  }

  TensorPtr attention_out(const std::string& layer) {
    return joined(per_rank(layer + "attention.dense.weight", {model_.width / ranks_, model_.width}),
                  Axis::Rows);
  }

  // Adds the MLP's tensors, except the bias of `down`, which the caller adds.
  void mlp(const std::string& up, const std::string& down, const std::string& layer) {
    const int64_t share = model_.mlp_width / ranks_;
    const auto oriented = [&](const TensorPtr& matrix) {
      return model_.family == Family::Gpt2 ? matrix : transposed(matrix);
    };
    put(up + ".weight",
        oriented(joined(per_rank(layer + "mlp.dense_h_to_4h.weight", {model_.width, share}), Axis::Cols)));
    put(up + ".bias", joined(per_rank(layer + "mlp.dense_h_to_4h.bias", {share}), Axis::Rows));
    put(down + ".weight",
        oriented(joined(per_rank(layer + "mlp.dense_4h_to_h.weight", {share, model_.width}), Axis::Rows)));
  }

  void norm(const std::string& to, const std::string& from) {
    put(to + ".weight", vector(from + ".weight"));
    put(to + ".bias", vector(from + ".bias"));
  }

  void embedding_and_norm(const std::string& embedding, const std::string& final_norm) {
    put(embedding + ".weight", whole("wte", {model_.vocab, model_.width}));
    norm(final_norm, "final_layernorm");
  }

  Checkpoint& checkpoint_;
  Description model_;
  int64_t ranks_;
  std::shared_ptr<std::optional<File>> open_file_ = std::make_shared<std::optional<File>>();
};

// The section of a config.ini that describes the model: [gptj], [gpt] or [gptneox].
class Section {
 public:
  explicit Section(const fs::path& path) : ini_(Ini::read(path)) {
    for (const auto& [name, family] :
         {std::pair{"gptj", Family::GptJ}, {"gpt", Family::Gpt2}, {"gptneox", Family::GptNeoX}}) {
      if (!ini_.has_section(name)) continue;
      name_ = name;
      // A [gpt] section describes GPT-2, or GPT-J if it has a key for rotary embeddings.
      const bool rotary = ini_.has(name, "rotary_dim") || ini_.has(name, "rotary_embedding");
      family_ = family == Family::Gpt2 && rotary ? Family::GptJ : family;
      if (name_ == "gpt") require_plain_gpt();
      return;
    }
    fail("{} has no section [gptj], [gpt] or [gptneox]; FasterTransformer's other models are not supported",
         ini_.name());
  }

  Description description() const {
    const std::string type = ini_.text(name_, "weight_data_type");
    const std::optional<DType> dtype = parse_dtype(type);
    if (!dtype) ini_.reject(name_, "weight_data_type", "fp32, fp16 or bf16");
    if (has_transformers_keys()) {
      const int64_t width = size("n_embd");
      return {family_,
              *dtype,
              size("n_head", 1, 4096),
              width,
              is_none("n_inner") ? 4 * width : size("n_inner"),
              size("vocab_size"),
              size("n_layer", 1, kMaxLayers)};
    }
    const int64_t heads = size("head_num", 1, 4096);
    return {family_,
            *dtype,
            heads,
            heads * size("size_per_head", 1, 4096),
            size("inter_size"),
            size("vocab_size"),
            size("num_layer", 1, kMaxLayers)};
  }

  JsonObject config(const Description& model) const {
    Json keys = has_transformers_keys() ? transformers_keys(model) : family_keys(model);
    if (!has_transformers_keys()) {
      keys["bos_token_id"] = token("start_id");
      keys["eos_token_id"] = token("end_id");
    }
    keys["vocab_size"] = model.vocab;
    return JsonObject::of(std::move(keys), ini_.name());
  }

 private:
  // FauxPilot's converter copies transformers' config into [gpt], with values as Python prints them.
  bool has_transformers_keys() const {
    return name_ == "gpt" && ini_.has(name_, "n_embd") && !ini_.has(name_, "head_num");
  }
  bool is_none(const char* key) const { return ini_.text(name_, key, "None") == "None"; }

  Json transformers_keys(const Description& model) const {
    Json keys = gpt2_style_keys(model);
    const auto copy = [&](std::initializer_list<const char*> names, const auto& read) {
      for (const char* key : names) {
        if (ini_.has(name_, key)) keys[key] = is_none(key) ? Json() : Json(read(key));
      }
    };
    copy({"n_positions", "rotary_dim", "bos_token_id", "eos_token_id"},
         [&](const char* key) { return ini_.integer(name_, key); });
    copy({"layer_norm_epsilon"}, [&](const char* key) { return ini_.number(name_, key); });
    copy({"scale_attn_weights", "scale_attn_by_inverse_layer_idx"},
         [&](const char* key) { return ini_.boolean(name_, key); });
    copy({"activation_function", "tokenizer_class"}, [&](const char* key) { return ini_.text(name_, key); });
    return keys;
  }

  Json gpt2_style_keys(const Description& model) const {
    return {{"model_type", family_ == Family::GptJ ? "gptj" : "gpt2"},
            {"n_embd", model.width},
            {"n_head", model.heads},
            {"n_inner", model.mlp_width},
            {"n_layer", model.layers}};
  }

  int64_t size(const char* key, int64_t least = 1, int64_t most = kMaxDimension) const {
    const int64_t value = ini_.integer(name_, key);
    if (value < least || value > most)
      ini_.reject(name_, key, fmt::format("an integer from {} to {}", least, most));
    return value;
  }

  Json token(const char* key) const { return is_none(key) ? Json() : Json(ini_.integer(name_, key)); }

  // FasterTransformer also uses [gpt] for OPT and BLOOM, which these keys tell apart. Refuses such models.
  void require_plain_gpt() const {
    for (const auto& [key, value] : {std::pair{"model_variant", "gpt"},
                                     {"layernorm_type", "pre_layernorm"},
                                     {"activation_type", "Gelu"}}) {
      if (ini_.text(name_, key, value) != value) ini_.reject(name_, key, value);
    }
    for (const auto& [key, value] : {std::pair{"has_adapters", false},
                                     {"has_pre_decoder_layernorm", false},
                                     {"use_attention_linear_bias", false},
                                     {"has_positional_encoding", true},
                                     {"has_post_decoder_layernorm", true}}) {
      if (ini_.boolean(name_, key, value) != value) ini_.reject(name_, key, value ? "true" : "false");
    }
  }

  Json family_keys(const Description& model) const {
    const int64_t head_dim = model.width / model.heads;
    const auto rotary_dim = [&] {
      const int64_t rotated = size("rotary_embedding", 0, head_dim);
      if (rotated % 2 != 0) ini_.reject(name_, "rotary_embedding", "an even number");
      return rotated;
    };
    if (family_ == Family::GptNeoX) {
      // The model truncates head_dim * rotary_pct to an integer, so the 0.5 keeps a rounding error from
      // losing a dimension. gelu_fast is the tanh GELU, the only one that FasterTransformer has.
      const double fraction = (static_cast<double>(rotary_dim()) + 0.5) / static_cast<double>(head_dim);
      const bool parallel = ini_.boolean(name_, "use_gptj_residual", true);
      return {{"model_type", "gpt_neox"},           {"hidden_size", model.width},
              {"num_attention_heads", model.heads}, {"intermediate_size", model.mlp_width},
              {"num_hidden_layers", model.layers},  {"rotary_pct", fraction},
              {"use_parallel_residual", parallel},  {"hidden_act", "gelu_fast"}};
    }
    Json keys = gpt2_style_keys(model);
    if (family_ == Family::GptJ) {
      keys["rotary_dim"] = rotary_dim();
    } else {
      keys["n_positions"] = size("max_pos_seq_len");
      keys["layer_norm_epsilon"] = ini_.number(name_, "layernorm_eps", 1e-5);
    }
    return keys;
  }

  Ini ini_;
  std::string name_;
  Family family_ = Family::GptJ;
};

std::pair<Description, JsonObject> describe_folder(const fs::path& folder,
                                                   const std::optional<JsonObject>& fallback) {
  const fs::path path = folder / "config.ini";
  if (fs::exists(path)) {
    require_file(path);
    const Section section(path);
    const Description model = section.description();
    return {model, section.config(model)};
  }
  if (!fallback) {
    fail(
        "{} is missing, and FasterTransformer's weight files do not record their sizes. Write one, or run "
        "gptj_example, which takes them from its own ini",
        path.string());
  }
  return {{Family::GptJ, DType::F32, fallback->size("n_head"), fallback->size("n_embd"),
           fallback->size("n_inner"), fallback->size("vocab_size"),
           fallback->integer("n_layer", {}, 1, kMaxLayers)},
          *fallback};
}

}  // namespace

Checkpoint open_faster_transformer(const fs::path& folder, const std::optional<JsonObject>& fallback) {
  const auto [model, config] = describe_folder(folder, fallback);
  Checkpoint checkpoint{.config = config, .folder = folder, .default_tokenizer = usual_tokenizer(config)};
  // FauxPilot's models are CodeGen's, whose tokenizer adds runs of spaces and tabs to GPT-2's.
  if (config.text("tokenizer_class", "") == "CodeGenTokenizer")
    checkpoint.default_tokenizer = "Salesforce/codegen-350M-mono";
  Translator translator(checkpoint, model);
  switch (model.family) {
    case Family::GptJ: translator.gptj(); break;
    case Family::Gpt2: translator.gpt2(); break;
    case Family::GptNeoX: translator.gpt_neox(); break;
  }
  return checkpoint;
}

}  // namespace lockstep
