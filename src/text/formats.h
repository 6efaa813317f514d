#pragma once

#include <filesystem>

#include "core/json.h"
#include "text/pipeline.h"
#include "text/settings.h"

// One reader for each way to store a tokenizer. They throw Error, or Json::exception for a field that is
// missing or of another type; load_tokenizer() adds the file's name.
namespace lockstep::text {

inline constexpr int64_t kMaxFileBytes = 256'000'000;

Pipeline read_tokenizer_json(const std::filesystem::path& folder, Settings settings);
Pipeline read_vocab_and_merges(const std::filesystem::path& folder, Settings settings);
Pipeline read_sentencepiece(const std::filesystem::path& folder, Settings settings);

// Also true of a link that leads nowhere, as in a hub cache that lost a file: reading that is an error.
bool is_present(const std::filesystem::path& path);
// Calls `read`, and turns what it throws into an Error that begins with the path.
void naming_file(const std::filesystem::path& path, const std::function<void()>& read);

// Parts that the formats share.
int32_t read_token_id(const Json& id);
Vocabulary read_vocabulary(const Json& ids_by_token);
AddedToken read_added_token(const Json& token, int32_t id);
PrependScheme read_prepend_scheme(const Json& step);  // Of a Metaspace step.

// Null if the key is absent.
const Json& optional_field(const Json& object, const char* key);
bool flag_field(const Json& object, const char* key, bool fallback);
const std::string& string_field(const Json& object, const char* key);

}  // namespace lockstep::text
