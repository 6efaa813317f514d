#include "compat/gptj_ini.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"

namespace lockstep {
namespace {

constexpr std::string_view kInstance = "ft_instance_hyperparameter";
constexpr std::string_view kRequest = "request";
constexpr std::string_view kOurs = "lockstep";
constexpr int64_t kLargestSize = 1 << 24;
constexpr int64_t kLargestBatch = 1 << 16;

// Each key has a blank on both sides. Those on a list's last line never change FasterTransformer's output.
constexpr std::string_view kInstanceKeys =
    " data_type model_name model_dir max_seq_len beam_width top_k top_p temperature len_penalty"
    " min_length"
    " beam_search_diversity_rate repetition_penalty presence_penalty tensor_para_size pipeline_para_size"
    " max_batch_size enable_custom_all_reduce ";
constexpr std::string_view kModelKeys =
    " head_num size_per_head inter_size vocab_size decoder_layers rotary_embedding start_id end_id"
    " prompt_learning_type num_tasks prompt_learning_start_id ";
constexpr std::string_view kRequestKeys = " request_batch_size request_output_len memory_len ";
constexpr std::string_view kOurKeys = " device gemm_profile seed threads ";

struct Section {
  const Ini& ini;
  std::string_view name;

  int64_t integer(std::string_view key, int64_t lowest, int64_t highest,
                  std::optional<int64_t> fallback = {}) const {
    const int64_t value = ini.integer(name, key, fallback);
    if (value < lowest || value > highest) {
      ini.reject(name, key, fmt::format("a whole number from {} to {}", lowest, highest));
    }
    return value;
  }

  float number(std::string_view key, double lowest, double highest,
               std::optional<double> fallback = {}) const {
    const double value = ini.number(name, key, fallback);
    if (value < lowest || value > highest) {
      ini.reject(name, key, fmt::format("a number from {} to {}", lowest, highest));
    }
    return static_cast<float>(value);
  }
};

std::string model_section(const Ini& ini) {
  std::string name = ini.text(kInstance, "model_name");
  if (!ini.has_section(name))
    ini.reject(kInstance, "model_name", "the name of the section with the model's sizes");
  return name;
}

// Until mid-2022 an ini had is_half where it now has data_type, needed no inter_size, and meant something
// else by len_penalty.
bool is_early_ini(const Ini& ini) {
  return ini.has(kInstance, "is_half") && !ini.has(kInstance, "data_type");
}

GptjSizes read_sizes(const Ini& ini) {
  const std::string name = model_section(ini);
  const Section model{ini, name};
  const int64_t heads = model.integer("head_num", 1, kLargestSize);
  const int64_t head_dim = model.integer("size_per_head", 1, kLargestSize);
  const bool implied_mlp = is_early_ini(ini) && !ini.has(name, "inter_size");
  return {.heads = heads,
          .head_dim = head_dim,
          .mlp_width = implied_mlp ? 4 * heads * head_dim : model.integer("inter_size", 1, kLargestSize),
          .vocab = model.integer("vocab_size", 1, kLargestSize),
          .layers = model.integer("decoder_layers", 1, kLargestSize),
          .rotary_dim = model.integer("rotary_embedding", 0, kLargestSize),
          .start_token = static_cast<int32_t>(model.integer("start_id", 0, kLargestSize)),
          .end_token = static_cast<int32_t>(model.integer("end_id", 0, kLargestSize))};
}

DType read_dtype(const Ini& ini) {
  if (is_early_ini(ini))
    return Section{ini, kInstance}.integer("is_half", 0, 1) == 1 ? DType::F16 : DType::F32;
  const std::optional<DType> dtype = parse_dtype(ini.keyword(kInstance, "data_type"));
  if (!dtype) ini.reject(kInstance, "data_type", "fp32, fp16 or bf16");
  return *dtype;
}

RunOptions read_options(const Ini& ini) {
  const Section instance{ini, kInstance};
  RunOptions options;
  options.model = ini.text(kInstance, "model_dir");
  if (options.model.empty()) ini.reject(kInstance, "model_dir", "the checkpoint's folder");
  options.dtype = read_dtype(ini);
  options.tensor_ranks = instance.integer("tensor_para_size", 1, 4096);
  options.stages = instance.integer("pipeline_para_size", 1, 4096);

  const std::string device = ini.keyword(kOurs, "device", "auto");
  if (device != "auto" && device != "cuda" && device != "cpu")
    ini.reject(kOurs, "device", "auto, cuda or cpu");
  options.device = device == "cuda" ? Device::Cuda : device == "cpu" ? Device::Cpu : Device::Auto;
  options.threads = Section{ini, kOurs}.integer("threads", 0, 1024, 0);
  options.gemm_profile = ini.text(kOurs, "gemm_profile", "");
  return options;
}

void read_sampling(const Section& instance, Decoding& decoding) {
  const int64_t top_k = instance.integer("top_k", 0, INT32_MAX);
  const float top_p = instance.number("top_p", 0, 1);
  const float temperature = instance.number("temperature", 0, 1e6);
  const bool greedy = top_k == 1 || (top_k == 0 && top_p == 0);
  decoding.temperature = greedy ? 0 : temperature;
  decoding.top_k = top_k;
  decoding.top_p = top_p == 0 ? 1 : top_p;
}

void read_beam_search(const Section& instance, Decoding& decoding) {
  decoding.n = decoding.beam_width;
  const bool early = is_early_ini(instance.ini);
  decoding.length_penalty = early ? 0 : instance.number("len_penalty", -10, 10, 0);
  if (early && instance.ini.number(kInstance, "len_penalty", 1) != 1) {
    instance.ini.reject(kInstance, "len_penalty",
                        "1: beside is_half it scales the end token's logit, which is not implemented");
  }
  if (instance.ini.number(kInstance, "temperature", 1) != 1) {
    instance.ini.reject(kInstance, "temperature", "1: beam search has no temperature");
  }
  if (instance.ini.number(kInstance, "beam_search_diversity_rate", 0) != 0) {
    instance.ini.reject(kInstance, "beam_search_diversity_rate", "0: diverse beam search is not implemented");
  }
}

Decoding read_decoding(const Ini& ini, int32_t end_token) {
  const Section instance{ini, kInstance};
  Decoding decoding;
  decoding.max_tokens = Section{ini, kRequest}.integer("request_output_len", 0, kLargestSize);
  decoding.min_tokens = instance.integer("min_length", 0, kLargestSize, 0);
  decoding.seed = Section{ini, kOurs}.integer("seed", 0, INT64_MAX, 0);
  decoding.repetition_penalty = instance.number("repetition_penalty", 0.001, 1000, 1);
  decoding.ignore_eos = true;  // The ini's end_id takes the place of the checkpoint's.
  decoding.stop_token_ids = {end_token};
  decoding.beam_width = instance.integer("beam_width", 1, kMaxBeamWidth);
  if (decoding.beam_width > 1) {
    read_beam_search(instance, decoding);
  } else {
    read_sampling(instance, decoding);
  }
  return decoding;
}

// One ini may describe several models, and each model's prompt-learning tasks.
bool describes_model_or_task(const Ini& ini, std::string_view section) {
  return ini.has(section, "head_num") || ini.has(section, "task_name");
}

void warn_of_unknown_sections(const Ini& ini, const std::string& model) {
  const std::vector<Ini::Entry>& entries = ini.entries();
  for (auto first = entries.begin(); first != entries.end();) {
    const std::string& section = first->section;
    const auto end =
        std::find_if(first, entries.end(), [&](const Ini::Entry& entry) { return entry.section != section; });
    const int line = std::ranges::min_element(first, end, {}, &Ini::Entry::line)->line;
    first = end;
    if (section == kInstance || section == kRequest || section == kOurs ||
        describes_model_or_task(ini, section))
      continue;
    log::warn("{} line {}: the keys {} have no effect; expected them in [{}], [{}], [{}] or [{}]", ini.name(),
              line, section.empty() ? "before the first section" : fmt::format("in [{}]", excerpt(section)),
              kInstance, kRequest, kOurs, excerpt(model));
  }
}

}  // namespace

GptjSettings read_gptj_settings(const Ini& ini) {
  GptjSettings settings;
  settings.options = read_options(ini);
  settings.sizes = read_sizes(ini);
  settings.options.fallback_config = settings.sizes.as_config("the sizes in the run's ini");
  settings.presence_penalty = Section{ini, kInstance}.number("presence_penalty", -1000, 1000, 0);
  settings.decoding = read_decoding(ini, settings.sizes.end_token);
  settings.batch = Section{ini, kRequest}.integer("request_batch_size", 1, kLargestBatch);
  return settings;
}

void warn_of_unknown_names(const Ini& ini) {
  const std::string model = ini.text(kInstance, "model_name", "<model_name>");
  warn_of_unknown_sections(ini, model);
  const std::string instance_keys = std::string(kInstanceKeys) + (is_early_ini(ini) ? "is_half " : "");
  const std::pair<std::string_view, std::string_view> sections[] = {
      {kInstance, instance_keys}, {kRequest, kRequestKeys}, {kOurs, kOurKeys}, {model, kModelKeys}};
  for (const auto& [section, keys] : sections) {
    for (const Ini::Entry& entry : ini.section(section)) {
      if (keys.find(" " + entry.key + " ") != std::string_view::npos) continue;
      log::warn("{} line {}: [{}] has no key {}, so the line has no effect", ini.name(), entry.line,
                excerpt(section), excerpt(entry.key));
    }
  }
}

void check_against_model(const Ini& ini, const ModelSource& source, int64_t row_length) {
  const ModelInfo& model = source.info();
  const LayerSpec& layer = source.spec().layers[0];
  const auto* attention = layer.find_attention();
  const auto* mlp = layer.feed_forward ? std::get_if<MlpSpec>(&layer.feed_forward->block) : nullptr;
  const std::string section = model_section(ini);
  if (attention == nullptr || mlp == nullptr) {
    const std::string expected = fmt::format("a model with attention, but it holds {}", model.family);
    ini.reject(kInstance, "model_dir", expected);
  }
  const std::pair<std::string_view, int64_t> sizes[] = {
      {"head_num", attention->heads},   {"size_per_head", attention->head_dim},
      {"inter_size", mlp->width},       {"vocab_size", model.vocab},
      {"decoder_layers", model.layers}, {"rotary_embedding", attention->rotary.dims()}};
  for (const auto& [key, size] : sizes) {
    if (ini.integer(section, key, size) != size)
      ini.reject(section, key, fmt::format("the checkpoint's {}", size));
  }
  for (const char* key : {"start_id", "end_id"}) Section{ini, section}.integer(key, 0, model.vocab - 1);
  if (model.max_positions > 0 && row_length > model.max_positions) {
    ini.reject(kRequest, "request_output_len",
               fmt::format("less: a row would have {} tokens, and this model holds {}", row_length,
                           model.max_positions));
  }
}

void check_length(const Ini& ini, int64_t prompt_tokens) {
  const int64_t output = ini.integer(kRequest, "request_output_len");
  const int64_t total = prompt_tokens + output;
  const std::string sum =
      fmt::format("{}, the longest prompt ({}) plus request_output_len ({})", total, prompt_tokens, output);
  if (ini.integer(kInstance, "max_seq_len", total) < total)
    ini.reject(kInstance, "max_seq_len", "at least " + sum);
  if (const int64_t window = ini.integer(kRequest, "memory_len", 0); window != 0 && window < total) {
    ini.reject(kRequest, "memory_len", "0 or at least " + sum + ": a sliding window is not implemented");
  }
}

}  // namespace lockstep
