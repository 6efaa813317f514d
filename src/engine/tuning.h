#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "parallel/world.h"

// Tuning profiles: the files of `lockstep tune` and gpt_gemm. docs/tuning.md gives the format.
namespace lockstep {

struct ProfileEntry {
  std::string device;  // Backend::tuning_identity()
  DType dtype = DType::F32;
  GemmKey key;
  std::string choice;
  double seconds = 0;
  double default_seconds = 0;
};
using Profile = std::vector<ProfileEntry>;

// The keys for steps of up to `max_rows` tokens, of which up to `max_outputs` need logits.
std::vector<GemmKey> gemm_keys(const std::vector<MatrixShape>& layer_gemms, const MatrixShape& head,
                               int64_t max_rows, int64_t max_outputs);

struct GemmWinner {
  GemmTiming timing;
  double default_seconds = 0;
};
// `time_all` times every candidate, the default first. Another than the default wins only if it is clearly
// faster each time that they are timed again.
GemmWinner confirmed_winner(const std::function<std::vector<GemmTiming>()>& time_all);

// Times each key's candidates, and prints those that beat the default.
Profile tune_gemms(Backend& backend, const std::vector<GemmKey>& keys);

// A gemm_config.in that FasterTransformer wrote reads as an empty profile, with a notice.
Profile read_profile(const std::filesystem::path& path);
Profile parse_profile(std::string_view text, const std::string& name);
// Of entries for the same device, dtype and key, the last is kept.
void write_profile(const std::filesystem::path& path, const Profile& profile);

// Collective: rank 0 reads the file, and each back end gets the entries that were timed on its like.
void use_profile(World& world, const std::filesystem::path& path, Backend& backend);
void report_profile_use(const std::filesystem::path& path, const GemmTable& table);

}  // namespace lockstep
