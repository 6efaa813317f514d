#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "parallel/world.h"

// Tuning profiles: the files of `lockstep tune` and gpt_gemm. docs/tuning.md gives the format.
namespace lockstep {

struct ProfileEntry {
  std::string device;  // Tuner::identity()
  DType dtype = DType::F32;
  GemmKey key;
  std::string choice;
  double seconds = 0;
  double default_seconds = 0;
};
using Profile = std::vector<ProfileEntry>;

inline constexpr int64_t kLargestProfile = 16 << 20;  // In bytes.

Profile read_profile(const std::filesystem::path& path);
Profile parse_profile(std::string_view text, const std::string& name);
// Of entries for the same device, dtype and key, the last is kept.
void write_profile(const std::filesystem::path& path, const Profile& profile);

// Collective: rank 0 reads the file, and each back end gets the entries that were timed on the same kind of
// device.
void use_profile(World& world, const std::filesystem::path& path, Backend& backend);
void report_profile_use(const std::filesystem::path& path, const GemmTable& table);

}  // namespace lockstep
