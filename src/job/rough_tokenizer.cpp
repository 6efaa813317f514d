#include "job/rough_tokenizer.h"

#include <fmt/format.h>

namespace lockstep {
namespace {

constexpr size_t kRoughTokenBytes = 7;

class RoughTokenizer final : public Tokenizer {
 public:
  explicit RoughTokenizer(int64_t vocab) : vocab_(static_cast<int32_t>(vocab)) {}

  std::vector<int32_t> encode(std::string_view text, bool /*add_special*/) const override {
    std::vector<int32_t> tokens;
    while (!text.empty()) {
      const std::string_view token = text.substr(0, std::min<size_t>(text.find(' ', 1), kRoughTokenBytes));
      tokens.push_back(static_cast<int32_t>(std::hash<std::string_view>()(token) % vocab_));
      text.remove_prefix(token.size());
    }
    return tokens;
  }
  std::vector<int32_t> encode_pieces(const std::vector<std::string>& pieces,
                                     bool add_special) const override {
    return encode(fmt::format("{}", fmt::join(pieces, "")), add_special);
  }
  std::string_view bytes_of(int32_t /*token*/) const override { return {}; }
  bool adds_leading_space() const override { return false; }
  int32_t size() const override { return vocab_; }
  std::optional<int32_t> end_token() const override { return 0; }
  bool is_special(int32_t /*token*/) const override { return false; }
  const NamedTokens& named_tokens() const override { return named_; }

 private:
  int32_t vocab_;
  NamedTokens named_;
};

}  // namespace

std::unique_ptr<Tokenizer> make_rough_tokenizer(int64_t vocab) {
  return std::make_unique<RoughTokenizer>(vocab);
}

}  // namespace lockstep
