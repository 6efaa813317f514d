#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/formats.h"

namespace lockstep {
namespace {

struct Format {
  const char* file;
  text::Pipeline (*read)(const std::filesystem::path& folder, text::Settings settings);
};

// In order of preference.
constexpr Format kFormats[] = {{"tokenizer.json", text::read_tokenizer_json},
                               {"vocab.json", text::read_vocab_and_merges},
                               {"tokenizer.model", text::read_sentencepiece}};

}  // namespace

bool text::is_present(const std::filesystem::path& path) {
  return std::filesystem::exists(std::filesystem::symlink_status(path));
}

void text::naming_file(const std::filesystem::path& path, const std::function<void()>& read) {
  try {
    read();
  } catch (const Json::exception& error) {
    fail("{}: {}", path.string(), excerpt(reason_of(error)));
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(path.string())) throw;
    fail("{}: {}", path.string(), error.what());
  }
}

std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder, std::string_view model_type) {
  for (const Format& format : kFormats) {
    const std::filesystem::path path = folder / format.file;
    if (!text::is_present(path)) continue;
    const text::Settings settings = text::read_settings(folder, model_type);
    std::unique_ptr<Tokenizer> tokenizer;
    text::naming_file(path, [&] { tokenizer = text::make_tokenizer(format.read(folder, settings)); });
    return tokenizer;
  }
  return nullptr;
}

std::string decode_continuation(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens) {
  std::string text;
  Utf8Stream stream;
  for (const int32_t token : tokens) stream.append(tokenizer.bytes_of(token), text);
  stream.finish(text);
  return text;
}

std::string decode(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens) {
  std::string text = decode_continuation(tokenizer, tokens);
  if (tokenizer.adds_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

}  // namespace lockstep
