#include "models/loading/siblings.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/layouts/detect.h"
#include "checkpoint/shards/shards.h"
#include "checkpoint/tokenizer_files.h"
#include "core/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

Sibling as_stored(const StoredModel& model) {
  const Checkpoint& checkpoint = model.checkpoint;
  const auto has_zero_points = [](const auto& entry) { return entry.second.format.zero_points; };
  return {model,
          model.architecture.info.stored_dtype,
          checkpoint.quantization,
          checkpoint.folder,
          checkpoint.source,
          std::ranges::any_of(model.architecture.quantized, has_zero_points)};
}

std::string tokenizer_fingerprint(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(folder / name)) files.push_back(folder / name);
  }
  return fingerprint_files(files, Coverage::Whole);
}

// `b` may have been rounded from `a`, so both are read in its type.
bool equal_blocks(const Tensor& a, const Tensor& b, const Block& block) {
  const auto bytes_of = [&](const Tensor& tensor) {
    std::vector<std::byte> bytes(block.rows.size() * block.cols.size() * size_of(b.dtype()));
    tensor.read(block, host_matrix(bytes.data(), b.dtype(), block.rows.size(), block.cols.size()));
    return bytes;
  };
  return bytes_of(a) == bytes_of(b);
}

// A conversion that is yet to be made has only its originals to compare, and in version 1 of the shards the
// rank count affects the rounding. Each value is off by at most one quantization step, and no step exceeds
// the row's largest magnitude / levels. So the two may differ by twice that.
bool equal_within_rounding(const Tensor& a, const Tensor& b, const Block& block, Quantization quantization) {
  const std::vector<float> ours = a.read_floats(block);
  const std::vector<float> theirs = b.read_floats(block);
  const float levels = quantization == Quantization::Int8 ? 127 : 7;
  for (size_t first = 0; first < ours.size(); first += a.cols()) {
    float largest = 0;
    float gap = 0;
    for (size_t i = first; i < first + a.cols(); ++i) {
      largest = std::max(largest, std::abs(ours[i]));
      gap = std::max(gap, std::abs(ours[i] - theirs[i]));
    }
    if (gap > 2 * largest / levels) return false;
  }
  return true;
}

// The name of the first tensor that differs, or nothing.
std::string differing_tensor(const Sibling& a, const Sibling& b) {
  for (const auto& [name, ours] : a.model.sources) {
    const Tensor& theirs = *b.model.sources.at(name);
    const bool exactly = !theirs.is_quantized() || (a.quantization != "int8" && a.quantization != "int4");
    const auto equal = [&](const Block& block) {
      return exactly ? equal_blocks(*ours, theirs, block)
                     : equal_within_rounding(*ours, theirs, block, theirs.quantization().format.element);
    };
    if (!std::ranges::all_of(ours->row_blocks(), equal)) return name;
  }
  return "";
}

// Such as "their configs differ". Empty if they are the same.
std::string difference(const Sibling& a, const Sibling& b) {
  if (a.model.checkpoint.config.dump() != b.model.checkpoint.config.dump()) return "their configs differ";
  if (a.quantization != b.quantization)
    return fmt::format("their quantizations are {} and {}", a.quantization, b.quantization);
  if (a.quantization == "int4" && a.has_zero_points != b.has_zero_points)
    return "one holds the int4 of an earlier release, which rounded differently";
  if (a.dtype != b.dtype) return fmt::format("their types are {} and {}", name_of(a.dtype), name_of(b.dtype));
  if (tokenizer_fingerprint(a.tokenizer_folder) != tokenizer_fingerprint(b.tokenizer_folder))
    return "their tokenizers differ";
  if (!a.source.empty() && a.source == b.source) return "";
  // Quantized weights can be compared only roughly, and a fine-tuned copy might pass.
  if (!a.source.empty() && !b.source.empty() && a.quantization != "none")
    return "they were quantized from different files";
  const std::string tensor = differing_tensor(a, b);
  return tensor.empty() ? "" : fmt::format("their weights differ, first in {}", tensor);
}

std::string difference_from_folder(const Sibling& ours, const fs::path& folder, const OpenOptions& options) {
  try {
    return difference(ours, as_stored(open_stored_model(folder, options)));
  } catch (const Error& error) {
    return fmt::format("they cannot be compared: {}", error.what());
  }
}

}  // namespace

void require_one_model(const fs::path& folder, const OpenOptions& options) {
  std::vector<fs::path> siblings = rank_folders(folder);
  if (holds_weights(folder)) siblings.insert(siblings.begin(), folder);
  if (siblings.size() < 2) return;
  const StoredModel model = open_stored_model(siblings[0], options);
  Sibling first = as_stored(model);
  // Only shards record a source to compare with, and hashing reads every weight.
  const auto holds_shards = [](const fs::path& sibling) { return fs::exists(sibling / kManifestName); };
  if (!model.checkpoint.holds_segments && std::ranges::any_of(siblings, holds_shards))
    first.source = fingerprint_of(model.checkpoint, Coverage::Whole);
  for (size_t i = 1; i < siblings.size(); ++i) {
    const std::string why = difference_from_folder(first, siblings[i], options);
    if (why.empty()) continue;
    fail(
        "{} is ambiguous: {} and {} should hold one model, but {}. Name the N-gpu folder that you mean, or "
        "move it out of this folder",
        folder.string(), siblings[0].string(), siblings[i].string(), why);
  }
}

void require_like_siblings(const Sibling& converted, const fs::path& folder, const fs::path& target) {
  for (const fs::path& sibling : rank_folders(folder)) {
    if (sibling.filename() == target.filename()) continue;
    const std::string why = difference_from_folder(converted, sibling, {});
    if (why.empty()) continue;
    fail(
        "{} and {} should hold one model, since the rank count picks between them, but {}. Choose another "
        "--output-dir, or remove {}",
        target.string(), sibling.string(), why, sibling.string());
  }
}

}  // namespace lockstep
