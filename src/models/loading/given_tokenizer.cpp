#include "models/loading/given_tokenizer.h"

#include <algorithm>

#include "core/error.h"

namespace lockstep {
namespace {

// A tokenizer may have gained a padding token or two that its model never sees.
constexpr int64_t kMostSpareTokens = 8;
// Models pad their vocabulary to a round size, and reserve ids, by a few percent.
constexpr double kLeastShareOfVocabulary = 0.9;

// Null if the model's own tokenizer cannot be read, which may be just why the user named another.
std::unique_ptr<Tokenizer> own_tokenizer(const std::filesystem::path& model_folder, std::string_view family) {
  try {
    return model_folder.empty() ? nullptr : load_tokenizer(model_folder, family);
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<Tokenizer> load_given_tokenizer(const std::string& name, const std::filesystem::path& folder,
                                                const std::filesystem::path& model_folder,
                                                const ModelInfo& model) {
  std::unique_ptr<Tokenizer> given = load_tokenizer(folder, model.family);
  if (!given)
    fail("--tokenizer {}: found no tokenizer.json, vocab.json with merges.txt, or tokenizer.model", name);

  const std::unique_ptr<Tokenizer> own = own_tokenizer(model_folder, model.family);
  const int64_t size = own ? own->size() : model.vocab;
  if (given->size() > std::max(size, model.vocab) + kMostSpareTokens ||
      given->size() < kLeastShareOfVocabulary * size) {
    fail("--tokenizer {} does not fit this model: it has {} tokens; expected about {}", name, given->size(),
         size);
  }
  for (const int32_t end : model.end_tokens) {
    if (end >= given->size() && end < size)
      fail("--tokenizer {} does not fit this model: it has {} tokens; the model's end token is {}", name,
           given->size(), end);
  }
  for (int32_t id = 0; own && id < std::min(own->size(), given->size()); ++id) {
    if (given->bytes_of(id) == own->bytes_of(id)) continue;
    fail(
        R"(--tokenizer {} does not fit this model: its token {} is "{}"; the model's own tokenizer has "{}")",
        name, id, excerpt(given->bytes_of(id)), excerpt(own->bytes_of(id)));
  }
  return given;
}

}  // namespace lockstep
