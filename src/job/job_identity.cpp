#include "job/job_identity.h"

#include <xxhash.h>

#include "core/error.h"

namespace lockstep {
namespace {

std::string recorded(const JobIdentity& identity, const std::string& item) {
  return identity.contains(item) ? identity.at(item) : "";
}

std::string identify_tokenizer(const Session& session) {
  constexpr int64_t kLargestFile = 1 << 30;
  if (session.tokenizer() == nullptr) return "none";
  // A fixed list, so that the identity stays the same when a later release reads or copies more files.
  uint64_t hash = 0;
  for (const char* name : {"tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model",
                           "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}) {
    const std::filesystem::path path = session.tokenizer_folder() / name;
    if (!std::filesystem::exists(path)) continue;
    const std::string bytes = read_file(path, kLargestFile);
    hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
  }
  return fmt::format("{} tokens with hash {:016x}", session.tokenizer()->size(), hash);
}

std::string identify_input(const JobOptions& job, int64_t requests, uint64_t hash) {
  return fmt::format("{} {} with hash {:016x}", requests, is_plain_text(job.input) ? "prompts" : "requests",
                     hash);
}

}  // namespace

JobIdentity identify_job(Session& session, const JobOptions& job, const std::optional<InputDigest>& input,
                         const ChatModel& chat, const std::string& known_model) {
  const Backend& backend = session.backend();
  JobIdentity identity = {
      {kInputItem, input ? identify_input(job, input->requests, input->numbered_hash) : kStreamInput},
      {kModelItem, known_model.empty() ? session.source().fingerprint(Coverage::Whole) : known_model},
      {"the tokenizer", identify_tokenizer(session)},
      {"--device", backend.info().name},
      {"--dtype", std::string(name_of(backend.info().dtype))},
      {"--kv-dtype", name_of(backend.info().kv_type)},
      {"--quantize", session.info().quantization_under(session.options().quantization)},
      {"--deterministic", backend.info().batch_invariant ? "true" : "false"},
      {"the number of tensor ranks", std::to_string(session.layout().sizes().tensor)},
      {"--seed", "0"},
  };
  for (const auto& [field, value] : job.defaults.as_json()) identity[flag_name(field)] = value;
  if (input && input->chats > 0) identity.insert(chat.identity().begin(), chat.identity().end());
  if (job.shard) identity[Shard::kFlag] = job.shard->text();
  if (session.options().user_set_max_length)
    identity["--max-model-len"] = std::to_string(session.options().max_length);
  return identity;
}

JobIdentity as_in_version_1(JobIdentity identity, const JobIdentity& before, const Session& session,
                            const JobOptions& job, const InputDigest& input) {
  identity[kInputItem] = identify_input(job, input.requests, input.text_hash);
  identity[kModelItem] = session.source().fingerprint(Coverage::Samples);
  // That version ran no chats, so none of its results depends on a template.
  identity.erase(ChatModel::kTemplateItem);
  identity.erase(ChatModel::kDefaultsItem);
  // The same files may give more tokens now that all of them are read, so only their hash is compared.
  const auto hash_of = [](const std::string& tokenizer) {
    return tokenizer.substr(tokenizer.rfind(' ') + 1);
  };
  if (hash_of(identity["the tokenizer"]) == hash_of(recorded(before, "the tokenizer")))
    identity["the tokenizer"] = recorded(before, "the tokenizer");
  // For the dtype that keep_types() has set, the default cache is the one that "auto" stood for.
  if (recorded(before, "--kv-dtype") == "auto" && !session.options().kv_type) identity["--kv-dtype"] = "auto";
  return identity;
}

JobIdentity as_before_corrections(JobIdentity identity, const JobIdentity& before) {
  identity[kInputItem] = recorded(before, kInputItem);
  // If only one of the two inputs has chats, none of those has a result to keep.
  for (const char* item : {ChatModel::kTemplateItem, ChatModel::kDefaultsItem}) {
    if (!before.contains(item)) {
      identity.erase(item);
    } else if (!identity.contains(item)) {
      identity[item] = before.at(item);
    }
  }
  // This changes only the requests that would fail without it.
  const std::string truncation = flag_name("truncate_prompt_tokens");
  if (!before.contains(truncation) && recorded(identity, truncation) == std::to_string(kKeepWhatFits))
    identity.erase(truncation);
  return identity;
}

JobIdentity without_hardware(JobIdentity identity) {
  for (const char* item :
       {"--device", "--dtype", "--kv-dtype", "--deterministic", "the number of tensor ranks"})
    identity.erase(item);
  return identity;
}

void keep_types(const JobIdentity& before, RunOptions& run) {
  if (!run.dtype) run.dtype = parse_dtype(recorded(before, "--dtype"));
  for (const auto& [name, type] : kKvTypeNames) {
    if (!run.kv_type && recorded(before, "--kv-dtype") == name) run.kv_type = type;
  }
}

}  // namespace lockstep
