#include "engine/tuning.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/json.h"
#include "core/log.h"

namespace lockstep {
namespace {

constexpr const char* kFormat = "lockstep-gemm-profile";
constexpr int kVersion = 1;
constexpr int64_t kLargestProfile = 16 << 20;
constexpr int kConfirmations = 2;
constexpr double kLeastGain = 1.02;

std::optional<ProfileEntry> parse_entry(const Json& entry) {
  const std::optional<DType> dtype = parse_dtype(entry.at("dtype").get<std::string>());
  const std::optional<Quantization> quantization =
      parse_quantization(entry.at("quantize").get<std::string>());
  if (!dtype || !quantization) return std::nullopt;
  const auto count = [&](const char* name) {
    return entry.at(name).is_number_integer() ? entry.at(name).get<int64_t>() : 0;
  };
  return ProfileEntry{entry.at("device").get<std::string>(),
                      *dtype,
                      {count("rows"), {count("outputs"), count("inputs"), *quantization}},
                      entry.at("choice").get<std::string>(),
                      entry.at("seconds").get<double>(),
                      entry.at("default_seconds").get<double>()};
}

}  // namespace

std::vector<GemmKey> gemm_keys(const std::vector<MatrixShape>& layer_gemms, const MatrixShape& head,
                               int64_t max_rows, int64_t max_outputs) {
  std::set<GemmKey> keys;
  for (int64_t rows = 1; rows <= row_bucket(max_rows); rows *= 2) {
    for (const MatrixShape& shape : layer_gemms) keys.insert({rows, shape});
    if (head.rows > 0 && rows <= row_bucket(max_outputs)) keys.insert({rows, head});
  }
  return {keys.begin(), keys.end()};
}

GemmWinner confirmed_winner(const std::function<std::vector<GemmTiming>()>& time_all) {
  const std::vector<GemmTiming> first = time_all();
  GemmTiming usual = first.front();
  GemmTiming best = *std::ranges::min_element(first, {}, &GemmTiming::seconds);
  const auto leads = [&] { return best.seconds * kLeastGain <= usual.seconds; };
  // A busy machine only ever adds time, so the default keeps its best time and its rival its worst.
  for (int round = 0; round < kConfirmations && leads(); ++round) {
    const std::vector<GemmTiming> again = time_all();
    const auto rival = std::ranges::find(again, best.choice, &GemmTiming::choice);
    usual.seconds = std::min(usual.seconds, again.front().seconds);
    best.seconds = rival != again.end() ? std::max(best.seconds, rival->seconds) : INFINITY;
  }
  return {leads() ? best : usual, usual.seconds};
}

Profile tune_gemms(Backend& backend, const std::vector<GemmKey>& keys) {
  log::info("timing {} GEMMs", keys.size());
  Profile profile;
  const double start = now_seconds();
  int changed = 0;
  for (const GemmKey& key : keys) {
    const auto [best, default_seconds] = confirmed_winner([&] { return backend.time_gemm(key); });
    profile.push_back(
        {backend.tuning_identity(), backend.dtype(), key, best.choice, best.seconds, default_seconds});
    if (best.seconds == default_seconds) continue;
    ++changed;
    log::info("[{}/{}] {} x {} by {} x {}: {} takes {:.1f} us, {:.2f}x the default's speed", profile.size(),
              keys.size(), key.rows, key.weight.cols, key.weight.cols, key.weight.rows, best.choice,
              best.seconds * 1e6, default_seconds / best.seconds);
  }
  log::info("tuned {} GEMMs in {}; {} keep the default", keys.size(), format_duration(now_seconds() - start),
            keys.size() - changed);
  return profile;
}

Profile parse_profile(std::string_view text, const std::string& name) {
  text = without_bom(text, name);
  if (text.starts_with("batch_size")) {
    log::info("{} was written by FasterTransformer, whose algorithm ids mean nothing here; running untuned",
              name);
    return {};
  }
  const Json file = parse_json(text, name);
  if (!file.is_object() || file.value("format", Json()) != kFormat ||
      !file.value("entries", Json()).is_array()) {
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
  std::string entries;
  for (const auto& [identity, e] : latest) {
    entries += fmt::format(
        R"({}  {{"device": {}, "dtype": "{}", "quantize": "{}", "rows": {}, "outputs": {}, "inputs": {}, )"
        R"("choice": {}, "seconds": {:.4g}, "default_seconds": {:.4g}}})",
        entries.empty() ? "" : ",\n", quote_json(e->device), name_of(e->dtype),
        name_of(e->key.weight.quantization), e->key.rows, e->key.weight.rows, e->key.weight.cols,
        quote_json(e->choice), e->seconds, e->default_seconds);
  }
  replace_file(path, fmt::format("{{\"format\": \"{}\", \"version\": {}, \"entries\": [\n{}\n]}}\n", kFormat,
                                 kVersion, entries));
}

void use_profile(World& world, const std::filesystem::path& path, Backend& backend) {
  std::string text = world.rank() == 0 ? read_file(path, kLargestProfile) : "";
  world.all().broadcast(text);
  const Profile profile = parse_profile(text, path.string());
  const std::string device = backend.tuning_identity();
  bool any_fit = false;
  for (const ProfileEntry& entry : profile) {
    if (entry.device != device || entry.dtype != backend.dtype()) continue;
    backend.gemm_table().set(entry.key, entry.choice);
    any_fit = true;
  }
  if (!any_fit && !profile.empty()) {
    log::warn("{} was tuned in {} on {}, but this run is in {} on {}; tune again to use it", path.string(),
              name_of(profile[0].dtype), excerpt(profile[0].device), name_of(backend.dtype()), device);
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
