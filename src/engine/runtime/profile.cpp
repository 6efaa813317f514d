#include "engine/runtime/profile.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"
#include "core/json.h"
#include "core/lines.h"
#include "core/log.h"

namespace lockstep {
namespace {

constexpr const char* kFormat = "lockstep-gemm-profile";
constexpr int kVersion = 1;

// Nothing for a type that this release does not know.
std::optional<ProfileEntry> parse_entry(const Json& entry) {
  const std::optional<DType> dtype = parse_dtype(entry.at("dtype").get<std::string>());
  const std::optional<QuantFormat> format = format_of_tuning_kind(entry.at("quantize").get<std::string>());
  if (!dtype || !format) return std::nullopt;
  const auto count = [&](const char* name) {
    return entry.at(name).is_number_integer() ? entry.at(name).get<int64_t>() : 0;
  };
  return ProfileEntry{entry.at("device").get<std::string>(),
                      *dtype,
                      {count("rows"), {count("outputs"), count("inputs"), *format}},
                      entry.at("choice").get<std::string>(),
                      entry.at("seconds").get<double>(),
                      entry.at("default_seconds").get<double>()};
}

}  // namespace

Profile parse_profile(std::string_view text, const std::string& name) {
  text = without_bom(text, name);
  if (!trim(text, " \t\r\n").starts_with('{')) {
    fail("{} is not a tuning profile: expected the JSON that Lockstep's tuners write, found \"{}\"", name,
         excerpt(text));
  }
  const Json file = parse_json(text, name);
  if (file.value("format", Json()) != kFormat || !file.value("entries", Json()).is_array()) {
    fail("{} is not a tuning profile: expected \"format\": \"{}\" and a list of entries", name, kFormat);
  }
  if (file.value("version", Json()) != kVersion) {
    fail("{} has profile version {}; this Lockstep reads version {}", name,
         describe(file.value("version", Json())), kVersion);
  }
  Profile profile;
  for (const Json& entry : file["entries"]) {
    try {
      if (std::optional<ProfileEntry> parsed = parse_entry(entry)) profile.push_back(std::move(*parsed));
    } catch (const Json::exception&) {
      log::warn("{}: skipping an entry with a missing or mistyped field: {}", name, describe(entry));
    }
  }
  return profile;
}

Profile read_profile(const std::filesystem::path& path) {
  return parse_profile(read_file(path, kLargestProfile), path.string());
}

void write_profile(const std::filesystem::path& path, const Profile& profile) {
  std::map<std::tuple<std::string, DType, GemmKey>, const ProfileEntry*> latest;
  for (const ProfileEntry& entry : profile) latest[{entry.device, entry.dtype, entry.key}] = &entry;
  OrderedJson file = {{"format", kFormat}, {"version", kVersion}, {"entries", OrderedJson::array()}};
  for (const auto& [identity, e] : latest) {
    file["entries"].push_back({{"device", e->device},
                               {"dtype", name_of(e->dtype)},
                               {"quantize", tuning_kind(e->key.weight.format)},
                               {"rows", e->key.rows},
                               {"outputs", e->key.weight.rows},
                               {"inputs", e->key.weight.cols},
                               {"choice", e->choice},
                               {"seconds", e->seconds},
                               {"default_seconds", e->default_seconds}});
  }
  replace_file(path, json_text(file, 1) + "\n");
}

void use_profile(World& world, const std::filesystem::path& path, Backend& backend) {
  std::string text = world.rank() == 0 ? read_file(path, kLargestProfile) : "";
  world.all().broadcast(text);
  const Profile profile = parse_profile(text, path.string());
  const std::string device = backend.tuner().identity();
  bool any_fit = false;
  for (const ProfileEntry& entry : profile) {
    if (entry.device != device || entry.dtype != backend.info().dtype) continue;
    backend.tuner().gemm_table().set(entry.key, entry.choice);
    any_fit = true;
  }
  if (!any_fit && !profile.empty()) {
    log::warn("{} was tuned in {} on {}, but this run is in {} on {}; tune again to use it", path.string(),
              name_of(profile[0].dtype), excerpt(profile[0].device), name_of(backend.info().dtype), device);
  }
}

void report_profile_use(const std::filesystem::path& path, const GemmTable& table) {
  log::info("GEMM profile {}: {} hits, {} misses", path.string(), table.hits().size(), table.misses().size());
  for (const GemmKey& key : table.misses()) {
    log::debug("no tuning entry for {} rows by a weight of {} x {}", key.rows, key.weight.rows,
               key.weight.cols);
  }
}

}  // namespace lockstep
