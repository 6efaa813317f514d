#include "text/grammar/grammar.h"

#include <fmt/format.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <ctime>
#include <map>
#include <mutex>

#include "core/error.h"
#include "text/grammar/translate.h"

namespace lockstep {
namespace {

constexpr size_t kMostEntries = 1024;
constexpr size_t kMostBytes = 256 << 20;
constexpr int64_t kSharedMaskBytes = 64 << 20;  // For rules that several grammars have, such as a string's.
constexpr double kSlowestMaskSeconds = 5;

// XGrammar's messages begin "[time] file:line: ".
std::string reason_in(const std::exception& error) {
  std::string_view text = error.what();
  if (const size_t end = text.find(": "); text.starts_with('[') && end != std::string_view::npos)
    text.remove_prefix(end + 2);
  return printable(text.substr(0, std::min<size_t>(text.find('\n'), 200)));
}

// Unlike the clock's, this time stands still while a job is suspended.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

xgrammar::TokenizerInfo vocabulary_of(const Tokenizer& tokenizer, int64_t vocab) {
  std::vector<std::string> texts(vocab);  // XGrammar never allows one that is empty, such as a padding row.
  for (int32_t token = 0; token < vocab; ++token) {
    // No UTF-8 has this byte, so only Token(id) matches a special token.
    texts[token] =
        tokenizer.is_special(token) ? fmt::format("\xff{}", token) : std::string(tokenizer.bytes_of(token));
  }
  return {texts, xgrammar::VocabType::RAW, static_cast<int>(vocab), std::vector<int32_t>()};
}

xgrammar::Grammar joined(const grammar::Translation& parts) {
  std::vector<xgrammar::Grammar> options;
  for (const std::string* text : {&parts.answer, &parts.calls}) {
    if (!text->empty()) options.push_back(xgrammar::Grammar::FromEBNF(*text));
  }
  const xgrammar::Grammar body = options.size() == 1 ? options[0] : xgrammar::Grammar::Union(options);
  return parts.lead.empty() ? body
                            : xgrammar::Grammar::Concat({xgrammar::Grammar::FromEBNF(parts.lead), body});
}

}  // namespace

struct CompiledGrammar {
  std::optional<xgrammar::CompiledGrammar> compiled;  // None if it is refused.
  std::string message;                                // The reason for that, or else a warning.
};

const std::string& warning_of(const CompiledGrammar& grammar) { return grammar.message; }

struct GrammarMatcher::State {
  xgrammar::GrammarMatcher matcher;
};

GrammarMatcher::GrammarMatcher(const CompiledGrammar& grammar)
    : state_(std::make_unique<State>(State{xgrammar::GrammarMatcher(grammar.compiled.value())})) {}

GrammarMatcher::GrammarMatcher(const GrammarMatcher& other)
    : state_(std::make_unique<State>(State{other.state_->matcher.Fork()})) {}

GrammarMatcher::GrammarMatcher(GrammarMatcher&& other) noexcept = default;

GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher other) noexcept {
  state_.swap(other.state_);
  return *this;
}

GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<uint32_t> mask) const {
  int64_t words = std::ssize(mask);
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  const double start = thread_seconds();
  try {
    state_->matcher.FillNextTokenBitmask(&tensor);
  } catch (const std::runtime_error& error) {
    throw GrammarError("the grammar cannot be followed: " + reason_in(error));
  }
  if (thread_seconds() - start > kSlowestMaskSeconds)
    throw GrammarError(fmt::format(
        "the grammar is too ambiguous: finding what may come next took more than the limit of {} s",
        kSlowestMaskSeconds));
}

void GrammarMatcher::accept(int32_t token) {
  bool accepted = false;
  try {
    accepted = state_->matcher.AcceptToken(token);
  } catch (const std::runtime_error& error) {
    throw GrammarError("the grammar cannot be followed: " + reason_in(error));
  }
  if (!accepted)
    throw GrammarError(
        fmt::format("internal error: the grammar refuses token {}, which its mask allowed", token));
}

bool GrammarMatcher::complete() const { return state_->matcher.IsCompleted(); }

struct GrammarCache::State {
  struct Entry {
    std::shared_ptr<const CompiledGrammar> grammar;
    int64_t last_use = 0;
  };

  CompiledGrammar compile(const GrammarSpec& spec) {
    try {
      const grammar::Translation parts = grammar::translate(spec, tokenizer);
      const std::lock_guard lock(compiling);
      // Masks are worked out when first needed, so compiling is quick whatever the vocabulary.
      if (!compiler) compiler.emplace(vocabulary_of(tokenizer, vocab), 1, true, kSharedMaskBytes, true);
      CompiledGrammar result{compiler->CompileGrammar(joined(parts))};
      if (!parts.unknown_keys.empty()) {
        result.message = "these are no keywords of JSON Schema, and so have no effect: " +
                         excerpt(fmt::format("{}", fmt::join(parts.unknown_keys, ", ")));
      }
      return result;
    } catch (const Error& error) {
      return {.message = error.what()};
    } catch (const std::runtime_error& error) {
      return {.message = "the grammar is refused: " + reason_in(error)};
    }
  }

  // Grammars grow as their masks are worked out, so all are measured anew.
  void make_room() {
    const auto bytes_of = [](const auto& item) {
      const auto& compiled = item.second.grammar->compiled;
      return item.first.source.size() + item.first.tools.size() +
             (compiled ? compiled->MemorySizeBytes() : 0);
    };
    size_t bytes = 0;
    for (const auto& item : entries) bytes += bytes_of(item);
    while (!entries.empty() && (entries.size() >= kMostEntries || bytes > kMostBytes)) {
      const auto oldest =
          std::ranges::min_element(entries, {}, [](const auto& item) { return item.second.last_use; });
      bytes -= std::min(bytes, bytes_of(*oldest));
      entries.erase(oldest);
    }
  }

  const Tokenizer& tokenizer;
  int64_t vocab;
  std::mutex compiling;
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::mutex
      mutex;  // Guards the rest. It is not held while compiling, which would stall the engine's lookups.
  std::map<GrammarSpec, Entry> entries;
  int64_t uses = 0;
  int64_t compilations = 0;
};

GrammarCache::GrammarCache(const Tokenizer& tokenizer, int64_t vocab) : state_(new State{tokenizer, vocab}) {}

GrammarCache::~GrammarCache() = default;

std::shared_ptr<const CompiledGrammar> GrammarCache::get(const GrammarSpec& spec) {
  std::unique_lock lock(state_->mutex);
  auto found = state_->entries.find(spec);
  if (found == state_->entries.end()) {
    lock.unlock();
    auto grammar = std::make_shared<const CompiledGrammar>(state_->compile(spec));
    lock.lock();
    ++state_->compilations;
    state_->make_room();
    found = state_->entries.try_emplace(spec, std::move(grammar)).first;
  }
  State::Entry& entry = found->second;
  entry.last_use = ++state_->uses;
  if (!entry.grammar->compiled) throw Error(entry.grammar->message);
  return entry.grammar;
}

int64_t GrammarCache::compilations() const {
  const std::lock_guard lock(state_->mutex);
  return state_->compilations;
}

}  // namespace lockstep
