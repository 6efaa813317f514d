#include "checkpoint/layouts/detect.h"

#include <algorithm>

#include "checkpoint/layouts/faster_transformer.h"
#include "checkpoint/layouts/hugging_face.h"
#include "checkpoint/layouts/mesh_jax.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool holds_faster_transformer(const fs::path& folder) {
  return fs::exists(folder / "config.ini") || fs::exists(folder / "model.wte.bin");
}

bool holds_mesh_jax(const fs::path& folder) {
  return fs::exists(folder / "shard_0") || fs::exists(folder / "shard_1");
}

// Shards run on any rank count, so any finished N-gpu folder will do.
std::optional<fs::path> find_rank_folder(const fs::path& folder, int preferred_ranks) {
  const std::vector<fs::path> found = rank_folders(folder);
  if (found.empty()) return std::nullopt;
  const fs::path preferred = folder / fmt::format("{}-gpu", preferred_ranks);
  return std::ranges::find(found, preferred) != found.end() ? preferred : found.front();
}

[[noreturn]] void explain_absence(const fs::path& folder) {
  for (const std::string& name : names_in(folder)) {
    if (name == shard_file_name(0) || name.ends_with("-gpu.partial") ||
        fs::exists(folder / name / shard_file_name(0))) {
      fail("{} holds a conversion that did not finish, with no {}; run lockstep convert again",
           folder.string(), kManifestName);
    }
  }
  fail(
      "{} holds no checkpoint; expected a config.json with weights, an N-gpu folder of Lockstep's or "
      "FasterTransformer's, or mesh-transformer-jax's shard_0",
      folder.string());
}

}  // namespace

bool holds_weights(const fs::path& folder) {
  return fs::exists(folder / kManifestName) || find_hugging_face_weights(folder) ||
         holds_faster_transformer(folder) || holds_mesh_jax(folder);
}

std::vector<fs::path> rank_folders(const fs::path& folder) {
  std::vector<fs::path> found;
  if (!fs::is_directory(folder)) return found;
  for (const std::string& name : names_in(folder)) {
    const fs::path path = folder / name;
    if (ranks_in_name(name) && (fs::exists(path / kManifestName) || holds_faster_transformer(path)))
      found.push_back(path);
  }
  std::ranges::stable_sort(found, {},
                           [](const fs::path& path) { return ranks_in_name(path.filename().string()); });
  return found;
}

Checkpoint open_checkpoint(const fs::path& folder, int preferred_ranks,
                           const std::optional<JsonObject>& fallback) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) fail("there is no folder {}", folder.string());
  if (fs::exists(folder / kManifestName)) return open_shards(folder);
  if (find_hugging_face_weights(folder)) return open_hugging_face(folder);
  if (holds_faster_transformer(folder)) return open_faster_transformer(folder, fallback);
  if (holds_mesh_jax(folder)) return open_mesh_jax(folder, fallback);
  if (const auto inner = find_rank_folder(folder, preferred_ranks))
    return open_checkpoint(*inner, preferred_ranks, fallback);
  for (const std::string& name : names_in(folder)) refuse_gguf(folder / name);
  if (fs::exists(folder / "config.json")) return open_hugging_face(folder);  // Throws: no weights.
  explain_absence(folder);
}

}  // namespace lockstep
