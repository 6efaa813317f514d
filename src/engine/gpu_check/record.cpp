#include "engine/gpu_check/record.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "checkpoint/checksum.h"
#include "core/error.h"
#include "core/file.h"
#include "core/json.h"
#include "core/log.h"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LeftOutVariant, name, reason, crashed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialResult, name, share_of_tolerance)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CheckRecord, conditions, failure, left_out, trials)

std::filesystem::path CheckRecord::path() const {
  Checksum checksum;
  for (const std::string& line : conditions) checksum.add(line.c_str(), std::ssize(line) + 1);
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", ""}, {"HOME", ".cache"}}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder == '/')
      return std::filesystem::path(folder) / below / "lockstep/gpu-checks" / (checksum.text() + ".json");
  }
  return {};
}

std::optional<CheckRecord> read_check_record(const std::vector<std::string>& conditions) {
  constexpr int64_t kLargestRecord = 1 << 20;
  try {
    auto record = read_json_file(CheckRecord{conditions}.path(), kLargestRecord).get<CheckRecord>();
    if (record.conditions == conditions) return record;
  } catch (const std::exception& error) {
    log::debug("there is no usable record of a GPU check: {}", error.what());
  }
  return std::nullopt;
}

void write_check_record(const CheckRecord& record) {
  const std::filesystem::path path = record.path();
  if (path.empty()) fail("neither XDG_CACHE_HOME nor HOME names a folder");
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (error) fail("cannot make {}: {}", path.parent_path().string(), error.message());
  replace_file(path, json_text(Json(record), 1) + "\n");
}

}  // namespace lockstep
