#include "checkpoint/layouts/stacked_experts.h"

#include <span>

#include "checkpoint/views.h"
#include "core/error.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxStackedExperts = 4096;

struct Respelling {
  std::string_view model_type;
  std::string_view from;
  std::string_view to;
};

// These hold before the stacks are cut, and the next afterwards.
constexpr Respelling kOfStacks[] = {
    {"mixtral", ".mlp.", ".block_sparse_moe."},
    {"granitemoehybrid", "_moe.input_linear.weight", "_moe.experts.gate_up_proj"},
    {"granitemoehybrid", "_moe.output_linear.weight", "_moe.experts.down_proj"},
    {"granitemoehybrid", "_moe.router.weight", "_moe.router.layer.weight"},
    {"nemotron_h", "model.", "backbone."},
};
constexpr Respelling kOfMatrices[] = {
    {"mixtral", ".gate_proj.", ".w1."},
    {"mixtral", ".up_proj.", ".w3."},
    {"mixtral", ".down_proj.", ".w2."},
};

std::string respelled(std::string name, std::string_view model_type,
                      std::span<const Respelling> respellings) {
  for (const auto& [family, from, to] : respellings) {
    const size_t at = name.find(from);
    if (family == model_type && at != std::string::npos) name.replace(at, from.size(), to);
  }
  return name;
}

void respell(Checkpoint& checkpoint, std::span<const Respelling> respellings) {
  const std::string model_type = checkpoint.config.text("model_type", "");
  TensorMap renamed;
  for (const auto& [name, tensor] : checkpoint.tensors)
    add_once(renamed, respelled(name, model_type, respellings), tensor);
  checkpoint.tensors = std::move(renamed);
}

// What a stack's name becomes after ".experts.<number>.", given what follows ".experts." in it:
// "down_proj.weight_scale" for "down_proj_scale". Empty if it is no stack.
std::string name_within_expert(std::string_view stack) {
  for (const std::string_view matrix : {"gate_up_proj", "up_proj", "down_proj"}) {
    if (!stack.starts_with(matrix)) continue;
    const std::string_view part = stack.substr(matrix.size());
    if (part == "_bias" || part == "_activation_scale") return fmt::format("{}.{}", matrix, part.substr(1));
    return fmt::format("{}.weight{}", matrix, part);
  }
  return "";
}

}  // namespace

std::string publishers_name_of(const std::string& name, std::string_view model_type) {
  return respelled(name, model_type, kOfStacks);
}

void unstack_experts(Checkpoint& checkpoint) {
  constexpr std::string_view kExperts = ".experts.";
  respell(checkpoint, kOfStacks);
  const bool inputs_first = checkpoint.config.text("model_type", "") == "gpt_oss";
  TensorMap unstacked;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const size_t at = name.find(kExperts);
    const std::string within =
        at == std::string::npos ? "" : name_within_expert(name.substr(at + kExperts.size()));
    if (within.empty()) {
      add_once(unstacked, name, tensor);
      continue;
    }
    const bool is_matrix = within.ends_with(".weight");
    if (tensor->rows() > kMaxStackedExperts ||
        (is_matrix ? tensor->shape().size() != 3 : tensor->shape().empty())) {
      fail("{} has shape {}; expected a stack of {}, one for each expert", tensor->origin(),
           shape_text(tensor->shape()), is_matrix ? "matrices" : "tensors");
    }
    for (int64_t index = 0; index < tensor->rows(); ++index) {
      const TensorPtr expert = tensor->expert(index);
      if (inputs_first && is_matrix) expert->expect_shape(expert->shape());  // The view would hide its type.
      add_once(unstacked, fmt::format("{}{}{}.{}", name.substr(0, at), kExperts, index, within),
               inputs_first && is_matrix ? transposed(expert) : expert);
    }
  }
  checkpoint.tensors = std::move(unstacked);
}

void part_expert_matrices(Checkpoint& checkpoint) {
  constexpr std::string_view kBoth = "gate_up_proj.weight";
  // In gpt-oss their rows alternate, as a back end wants them.
  if (checkpoint.config.text("model_type", "") == "gpt_oss") return;
  TensorMap parted;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!name.ends_with(kBoth) || name.find(".experts.") == std::string::npos) {
      add_once(parted, name, tensor);
      continue;
    }
    tensor->expect_shape(tensor->shape());  // The views would hide its type.
    const std::string expert = name.substr(0, name.size() - kBoth.size());
    const int64_t half = tensor->rows() / 2;
    add_once(parted, expert + "gate_proj.weight", sliced(tensor, Axis::Rows, {0, half}, "the gate half of "));
    add_once(parted, expert + "up_proj.weight",
             sliced(tensor, Axis::Rows, {half, tensor->rows()}, "the up half of "));
  }
  checkpoint.tensors = std::move(parted);
  respell(checkpoint, kOfMatrices);
}

}  // namespace lockstep
