#include "text/grammar/grammar.h"

#include <fmt/format.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"
#include "text/grammar/alphabet.h"
#include "text/grammar/time_limit.h"
#include "text/grammar/translate.h"
#include "text/grammar/xgrammar_log.h"

namespace lockstep {
namespace {

constexpr size_t kMostEntries = 1024;
constexpr size_t kMostBytes = 256 << 20;
constexpr int64_t kSharedMaskBytes = 64 << 20;  // For rules that several grammars have, such as a string's.
constexpr int kSlowestMaskSeconds = 5;

std::string reason_in(const std::exception& error) {
  const std::string_view text = error.what();
  return printable(text.substr(0, std::min<size_t>(text.find('\n'), 200)));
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
  const grammar::Alphabet* alphabet = nullptr;
  bool uses_twins = false;  // Whether it may have a JSON string of bounded length.
};

const std::string& warning_of(const CompiledGrammar& grammar) { return grammar.message; }

struct GrammarMatcher::State {
  xgrammar::GrammarMatcher matcher;
  const grammar::Alphabet& alphabet;
  bool uses_twins;
  grammar::Alphabet::Unfinished unfinished;
};

GrammarMatcher::GrammarMatcher(const CompiledGrammar& grammar)
    : state_(std::make_unique<State>(State{xgrammar::GrammarMatcher(grammar.compiled.value()),
                                           *grammar.alphabet, grammar.uses_twins})) {}

GrammarMatcher::GrammarMatcher(const GrammarMatcher& other) : state_(std::make_unique<State>(*other.state_)) {
  state_->matcher = other.state_->matcher.Fork();  // A plain copy would share its state.
}

GrammarMatcher::GrammarMatcher(GrammarMatcher&& other) noexcept = default;

GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher other) noexcept {
  state_.swap(other.state_);
  return *this;
}

GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<uint32_t> mask) const {
  const grammar::Alphabet& alphabet = state_->alphabet;
  if (!state_->unfinished.escape.empty()) return alphabet.fill_escape_mask(state_->unfinished, mask);
  int64_t words = xgrammar::GetBitmaskSize(static_cast<int>(alphabet.texts().size()));
  std::vector<uint32_t> wide(words);
  DLTensor tensor{.data = wide.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  const grammar::TimeLimit limit(kSlowestMaskSeconds);
  try {
    state_->matcher.FillNextTokenBitmask(&tensor);
  } catch (const std::runtime_error& error) {
    throw GrammarError("the grammar cannot be followed: " + reason_in(error));
  }
  alphabet.fold_mask(wide, state_->uses_twins, state_->unfinished, mask);
  if (limit.passed())
    throw GrammarError(fmt::format(
        "the grammar is too ambiguous: finding what may come next took more than the limit of {} s",
        kSlowestMaskSeconds));
}

void GrammarMatcher::accept(int32_t token) {
  auto& [matcher, alphabet, uses_twins, unfinished] = *state_;
  try {
    // Only a string of bounded length takes a twin, but in a union a free string may be at the same place.
    const std::optional<int32_t> twin =
        uses_twins && unfinished.escape.empty() ? alphabet.twin_of(token) : std::nullopt;
    if (twin && matcher.AcceptToken(*twin)) {
      matcher.Rollback(1);
      if (matcher.AcceptString(alphabet.for_any_string(*twin))) return alphabet.note_twin(token, unfinished);
    }
    if (!unfinished.escape.empty() || matcher.AcceptToken(token)) return alphabet.note(token, unfinished);
  } catch (const std::runtime_error& error) {
    throw GrammarError("the grammar cannot be followed: " + reason_in(error));
  }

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
      // Masks are worked out when first needed, so compiling is quick whatever the vocabulary.
      if (!compiler) {
        const std::vector<std::string>& texts = alphabet.emplace(tokenizer, vocab).texts();
        compiler.emplace(
            xgrammar::TokenizerInfo(texts, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()), 1,
            true, kSharedMaskBytes, true);
      }
      // A negated class in a user's own EBNF would match the stand-in for an escape.
      const bool has_json = spec.kind == GrammarSpec::Kind::JsonSchema || !spec.tools.empty();
      grammar::take_xgrammar_warning();
      CompiledGrammar result{.compiled = compiler->CompileGrammar(joined(parts)),
                             .alphabet = &alphabet.value(),
                             .uses_twins = has_json && spec.kind != GrammarSpec::Kind::Ebnf};
      if (const std::string ignored = grammar::take_xgrammar_warning(); !ignored.empty())
        throw std::runtime_error(ignored);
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

  std::shared_ptr<const CompiledGrammar> look_up(const GrammarSpec& spec) {
    const std::lock_guard lock(mutex);
    const auto found = entries.find(spec);
    if (found == entries.end()) return nullptr;
    found->second.last_use = ++uses;
    return found->second.grammar;
  }

  void insert(const GrammarSpec& spec, std::shared_ptr<const CompiledGrammar> grammar) {
    const std::lock_guard lock(mutex);
    ++compilations;
    make_room();
    entries[spec] = {std::move(grammar), ++uses};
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
  std::mutex
      compiling;  // Held while compiling, so that no two threads compile one spec. Guards the next two.
  std::optional<grammar::Alphabet> alphabet;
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
  std::shared_ptr<const CompiledGrammar> grammar = state_->look_up(spec);
  if (!grammar) {
    const std::lock_guard turn(state_->compiling);
    grammar = state_->look_up(spec);
    if (!grammar)
      state_->insert(spec, grammar = std::make_shared<const CompiledGrammar>(state_->compile(spec)));
  }
  if (!grammar->compiled) throw Error(grammar->message);
  return grammar;
}

int64_t GrammarCache::compilations() const {
  const std::lock_guard lock(state_->mutex);
  return state_->compilations;
}

}  // namespace lockstep
