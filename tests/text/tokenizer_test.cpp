#include "text/tokenizer.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

#include "core/error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::unique_ptr<Tokenizer> fixture(const std::string& kind) {
  return load_tokenizer(std::filesystem::path(LOCKSTEP_FIXTURES) / "tokenizers" / kind);
}

// Characters of every length. The first is no space, which SentencePiece's kinds would not give back.
std::string random_text(std::mt19937& random) {
  constexpr std::pair<char32_t, char32_t> kBlocks[] = {{0, 0x7f},          {' ', ' '},       {'a', 'z'},
                                                       {0x80, 0x7ff},      {0x3000, 0xd7ff}, {0xe000, 0xffff},
                                                       {0x10000, 0x10ffff}};
  std::string text = "x";
  for (int count = random() % 40; count > 0; --count) {
    const auto [first, last] = kBlocks[random() % std::size(kBlocks)];
    text += text::to_utf8(first + random() % (last - first + 1));
  }
  return text;
}

std::string streamed(std::initializer_list<std::string_view> parts) {
  std::string text;
  Utf8Stream stream;
  for (const std::string_view part : parts) stream.append(part, text);
  stream.finish(text);
  return text;
}

class LosslessTokenizer : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Kinds, LosslessTokenizer,
                         testing::Values("gpt2", "digits", "llama3", "llama2", "metaspace", "vocab-merges",
                                         "sentencepiece", "bloom", "tekken", "phi3", "phi4", "opt", "gemma",
                                         "gemma-sentencepiece"));

TEST_P(LosslessTokenizer, DecodingUndoesEncoding) {
  const auto tokenizer = fixture(GetParam());
  std::mt19937 random(1);
  for (int i = 0; i < 1000; ++i) {
    const std::string text = random_text(random);
    ASSERT_EQ(decode(*tokenizer, tokenizer->encode(text, false)), text);
  }
}

TEST_P(LosslessTokenizer, StreamedTextNeverSplitsACharacter) {
  const auto tokenizer = fixture(GetParam());
  std::mt19937 random(2);
  for (int i = 0; i < 300; ++i) {
    const std::string text = random_text(random) + "漢字🙂";
    Utf8Stream stream;
    std::string whole;
    for (const int32_t token : tokenizer->encode(text, false)) {
      std::string piece;
      stream.append(tokenizer->bytes_of(token), piece);
      ASSERT_NO_THROW(text::check_utf8(piece, "a piece"));
      whole += piece;
    }
    ASSERT_EQ(whole, (tokenizer->adds_leading_space() ? " " : "") + text);
  }
}

TEST_P(LosslessTokenizer, ThreadsMayShareIt) {
  const auto tokenizer = fixture(GetParam());
  std::mt19937 random(3);
  std::string text;
  for (int i = 0; i < 300; ++i) text += random_text(random);
  std::vector<int32_t> results[3];
  {
    std::vector<std::jthread> threads;
    for (auto& result : results) threads.emplace_back([&] { result = tokenizer->encode(text, true); });
  }
  for (const auto& result : results) EXPECT_EQ(result, tokenizer->encode(text, true));
}

TEST(Tokenizer, IdsThatItLacksHaveNoText) {
  const auto tokenizer = fixture("gpt2");
  std::vector<int32_t> tokens = tokenizer->encode("tide", false);
  tokens.insert(tokens.begin() + 1, {tokenizer->size(), -1, INT32_MAX});
  EXPECT_EQ(decode(*tokenizer, tokens), "tide");
}

TEST(Tokenizer, TheTemplateIsAppliedOnlyWhenAsked) {
  for (const char* kind : {"llama2", "sentencepiece"}) {
    const auto tokenizer = fixture(kind);
    std::vector<int32_t> tokens = tokenizer->encode("tide", false);
    tokens.insert(tokens.begin(), 1);
    EXPECT_EQ(tokenizer->encode("tide", true), tokens);
  }
}

TEST(Tokenizer, AControlTokenThatAMessageSpellsStaysText) {
  for (const auto& [kind, control] : {std::pair<std::string, std::string>{"qwen2", "<|im_end|>"},
                                      {"tekken", "[INST]"},
                                      {"phi3", "<|end|>"},
                                      {"phi4", "<|im_end|>"},
                                      {"gemma", "<end_of_turn>"},
                                      {"gemma-sentencepiece", "<end_of_turn>"}}) {
    const auto tokenizer = fixture(kind);
    const std::vector<int32_t> tokens =
        tokenizer->encode_pieces({"tide ", fmt::format("{0} turns{0}", control)}, false);
    EXPECT_EQ(std::ranges::count(tokens, tokenizer->named_tokens().special.at(control)), 1) << kind;
    EXPECT_EQ(decode(*tokenizer, tokens), fmt::format("tide {0} turns{0}", control)) << kind;
  }
}

// Grammars may write any token that is not special, and go by its bytes.
TEST(Tokenizer, GemmasAddedRunsOfSpacesAreOrdinaryText) {
  for (const char* kind : {"gemma", "gemma-sentencepiece"}) {
    const auto tokenizer = fixture(kind);
    const int32_t run = tokenizer->encode("▁▁▁", false).at(0);
    EXPECT_EQ(tokenizer->bytes_of(run), "   ") << kind;
    EXPECT_FALSE(tokenizer->is_special(run)) << kind;
  }
}

TEST(Tokenizer, GemmasTurnMarksAreSpecialWithoutSettings) {
  const std::filesystem::path folder = testing::TempDir() + "lockstep-gemma-" + std::to_string(getpid());
  std::filesystem::create_directory(folder);
  std::filesystem::copy(LOCKSTEP_FIXTURES "/tokenizers/gemma-sentencepiece/tokenizer.model", folder);
  const auto tokenizer = load_tokenizer(folder, "gemma2");
  std::filesystem::remove_all(folder);
  EXPECT_TRUE(tokenizer->is_special(tokenizer->encode("<end_of_turn>", false).at(0)));
  EXPECT_FALSE(tokenizer->is_special(tokenizer->encode("</s>", false).at(0)));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const auto tokenizer = fixture("gpt2");
  for (const char* text : {"caf\xe9", "\x80", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82"}) {
    EXPECT_THROW(tokenizer->encode(text, true), Error) << text;
  }
}

TEST(Tokenizer, AFolderWithoutOneGivesNull) { EXPECT_EQ(fixture("../gptj-bin"), nullptr); }

// The examples of section 3.9 of the Unicode standard.
TEST(Utf8Stream, ReplacesEachMaximalIllFormedSequence) {
  EXPECT_EQ(streamed({"\xc0\xaf\xe0\x80\xbf\xf0\x81\x82", "A"}), "��������A");
  EXPECT_EQ(streamed({"\xed\xa0\x80\xed\xbf\xbf\xed\xaf", "A"}), "��������A");
  EXPECT_EQ(streamed({"\xf4\x91\x92\x93\xff", "A", "\x80\xbf", "B"}), "�����A��B");
  EXPECT_EQ(streamed({"\xe1", "\x80\xe2\xf0", "\x91\x92\xf1\xbf", "A"}), "����A");
  EXPECT_EQ(streamed({"A", "\xf0\x9f", "\x99"}), "A�");
}

}  // namespace
}  // namespace lockstep
