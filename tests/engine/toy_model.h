#pragma once

#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "engine/engine.h"

// The engine over a toy model, whose next token is a hash of all that it reads back from its cache. A page or
// slot that is stale, shared wrongly or never written therefore changes the output.
namespace lockstep {

inline constexpr int32_t kVocab = 7;
inline constexpr int32_t kEndToken = 0;
inline constexpr int64_t kLongest = 96;
inline constexpr uint64_t kLongMark = 1U << 20;  // Added to all that a long sequence caches.

inline uint64_t mix(uint64_t state, uint64_t value) {
  state = (state + value + 1) * 0x9e3779b97f4a7c15U;
  return state ^ (state >> 29);
}

inline float logprob_of(uint64_t state, int32_t token) {
  return -static_cast<float>(mix(state, token) % 4096) / 1024;
}

inline int32_t draw(uint64_t state, uint32_t sample, uint32_t position) {
  return mix(mix(state, sample), position) % kVocab;
}

class ToyRunner final : public StepRunner {
 public:
  ToyRunner(const SchedulerOptions& options, int depth, bool runs_ahead)
      : options_(options), depth_(depth), runs_ahead_(runs_ahead) {
    for (const CacheKind kind : kCacheKinds) blocks_[kind].resize(options.cache.groups[kind].blocks, {99});
  }

  int depth() const override { return depth_; }
  bool runs_ahead() const override { return runs_ahead_; }
  void keep_alive() override {}

  void forward(const ForwardOrder& order) override {
    check_limits(order.batch);
    if (!pending_.empty()) ++steps_run_ahead;
    for (const auto& [kind, from, to] : order.copies) blocks_[kind].at(to) = blocks_[kind].at(from);
    std::vector<uint64_t> states;
    for (const Run& run : order.batch.runs) {
      RC_ASSERT(run.first_row == std::ssize(states));
      for (int32_t i = 0; i < run.length; ++i) states.push_back(advance(order.batch, run, i));
    }
    logits_.clear();
    for (const int32_t row : order.batch.output_rows) logits_.push_back(states.at(row));
  }

  void sample(const SampleBatch& batch) override {
    RC_ASSERT(std::ssize(batch.requests) <= options_.limits.samples);
    note_edits(batch);
    SampleResults results;
    for (const SampleRequest& request : batch.requests) {
      answer(logits_.at(request.row), request, results);
      if (heeds_edits && request.kind == SampleKind::Draw)
        results.winners.back() = draw_edited(batch, request);
      if (const auto spoiled = failures.find({request.sample, request.position}); spoiled != failures.end())
        results.winners.back().token = spoiled->second;
    }
    if (!results.winners.empty()) latest_ = results.winners;
    pending_.push_back(results);
    RC_ASSERT(std::ssize(pending_) <= depth_);
  }

  void collect(SampleResults& results) override {
    results = pending_.at(0);
    pending_.pop_front();
  }

  // What to answer in place of a token, by sample and position.
  std::map<std::pair<uint32_t, uint32_t>, int32_t> failures;
  bool heeds_edits = false;     // Whether a draw keeps to its bans and mask, and depends on all its edits.
  int64_t steps_run_ahead = 0;  // Begun before the last one's tokens were collected.
  // What each draw got from its table and its own edits: penalty and bias by token.
  using Edits = std::map<int32_t, std::pair<float, float>>;
  std::map<std::tuple<uint64_t, uint32_t, uint32_t>, Edits> edits;  // By seed, sample and position.
  int64_t tables_cleared = 0;
  int64_t entries_sent = 0;  // Edits and counts.

 private:
  bool has(CacheKind kind) const { return !blocks_[kind].empty(); }

  void note_edits(const SampleBatch& batch) {
    entries_sent += std::ssize(batch.edits) + std::ssize(batch.counts);
    std::set<int32_t> updated;
    for (const TableUpdate& update : batch.updates) {
      RC_ASSERT(update.table < options_.limits.runs && updated.insert(update.table).second);
      if (update.clears != 0) tables_[update.table] = {};
      tables_cleared += update.clears;
      for (const auto& [token, count] : std::span(batch.counts).subspan(update.first, update.size))
        tables_.at(update.table).at(token) = static_cast<Count>(count);
    }
    for (const SampleRequest& request : batch.requests) {
      if (request.kind != SampleKind::Draw) continue;
      edits[{request.seed, request.sample, request.position}] = edits_of(batch, request);
    }
  }

  Edits edits_of(const SampleBatch& batch, const SampleRequest& request) const {
    Edits found;
    const auto note = [&](const LogitEdit& edit) { found[edit.token] = {edit.penalty, edit.bias}; };
    for (int32_t token = 0; token < kVocab && request.table != kNoTable; ++token) {
      if (const Count count = tables_.at(request.table)[token]; count > 0)
        note(request.penalties.edit(token, count));
    }
    const std::span own = std::span(batch.edits).subspan(request.first_edit, request.edit_count);
    RC_ASSERT(std::ranges::adjacent_find(own, std::greater_equal(), &LogitEdit::token) == own.end());
    std::ranges::for_each(own, note);
    return found;
  }

  Candidate draw_edited(const SampleBatch& batch, const SampleRequest& request) const {
    uint64_t state = mix(mix(logits_.at(request.row), request.sample), request.position);
    uint32_t allowed = request.mask == kNoMask ? UINT32_MAX : batch.masks.at(request.mask);
    for (const auto& [token, edit] : edits_of(batch, request)) {
      const auto [penalty, bias] = edit;
      if (bias == -INFINITY) allowed &= ~(1U << token);
      // Adding 0 makes the two zeros alike, as they are to a logit.
      state =
          mix(mix(mix(state, token), std::bit_cast<uint32_t>(penalty)), std::bit_cast<uint32_t>(bias + 0.0F));
    }
    Tokens choices;
    for (int32_t token = 0; token < kVocab; ++token) {
      if ((allowed >> token & 1) != 0) choices.push_back(token);
    }
    if (choices.empty()) return {kAllBanned};
    const int32_t token = choices[state % choices.size()];
    return {token, logprob_of(mix(state, allowed), token)};
  }

  void check_limits(const Batch& batch) const {
    const StepLimits& limits = options_.limits;
    RC_ASSERT(std::ssize(batch.tokens) <= limits.rows && std::ssize(batch.runs) <= limits.runs);
    RC_ASSERT(std::ssize(batch.output_rows) <= limits.outputs);
    RC_ASSERT(std::ssize(batch.pages) <= limits.page_entries);
    std::set<int32_t> slots;
    for (const Run& run : batch.runs) {
      RC_ASSERT(run.length > 0 && (!has(CacheKind::Slots) || slots.insert(run.slot).second));
    }
    for (const CacheKind kind : {CacheKind::Pages, CacheKind::Window}) {
      if (has(kind)) check_that_written_pages_have_one_reader(batch, kind);
    }
  }

  int32_t first_seen(CacheKind kind, int32_t position) const {
    return kind == CacheKind::Window ? std::max(0, position + 1 - options_.cache.window) : 0;
  }

  static int32_t page_of(const Batch& batch, const Run& run, CacheKind kind, int32_t position) {
    return batch.pages.at((kind == CacheKind::Window ? run.first_window_page : run.first_page) +
                          position / kPageTokens);
  }

  void check_that_written_pages_have_one_reader(const Batch& batch, CacheKind kind) const {
    std::multiset<int32_t> read;
    std::set<int32_t> written;
    for (const Run& run : batch.runs) {
      const int32_t end = run.position + run.length;
      for (int32_t p = first_seen(kind, run.position) / kPageTokens * kPageTokens; p < end; p += kPageTokens)
        read.insert(page_of(batch, run, kind, p));
      for (int32_t p = run.position; p < end; ++p) written.insert(page_of(batch, run, kind, p));
    }
    for (const int32_t page : written) RC_ASSERT(read.count(page) == 1U);
  }

  // Each group by itself gives the hash of the sequence so far, so in a hybrid the two must agree.
  uint64_t advance(const Batch& batch, const Run& run, int32_t i) {
    int32_t token = batch.tokens.at(run.first_row + i);
    if (token < 0) token = std::max(0, latest_.at(-1 - token).token);
    const int32_t position = run.position + i;
    std::set<uint64_t> hashes;
    if (has(CacheKind::Slots)) {
      uint64_t& state = blocks_[CacheKind::Slots].at(run.slot)[0];
      hashes.insert(state = mix(position == 0 ? 0 : state, token));
    }
    const uint64_t mark = run.is_long != 0 ? kLongMark : 0;
    const auto cell = [&](CacheKind kind, int32_t p) -> uint64_t& {
      return blocks_[kind].at(page_of(batch, run, kind, p))[p % kPageTokens];
    };
    if (has(CacheKind::Pages)) {
      cell(CacheKind::Pages, position) = token + mark;
      uint64_t state = 0;
      for (int32_t p = 0; p <= position; ++p) state = mix(state, cell(CacheKind::Pages, p) - mark);
      hashes.insert(state);
    }
    if (has(CacheKind::Window)) {
      // A cell holds the hash up to its token, and each in the window must follow from the one before.
      const auto hash_at = [&](int32_t p) { return p < 0 ? 0 : cell(CacheKind::Window, p) - mark; };
      cell(CacheKind::Window, position) = mix(hash_at(position - 1), token) + mark;
      for (int32_t p = first_seen(CacheKind::Window, position) + 1; p < position; ++p) {
        bool follows = false;
        for (int32_t some = 0; some < kVocab; ++some) follows |= hash_at(p) == mix(hash_at(p - 1), some);
        RC_ASSERT(follows);
      }
      hashes.insert(hash_at(position));
    }
    if (options_.short_length > 0 && position >= options_.short_length) RC_ASSERT(run.is_long == 1);
    RC_ASSERT(hashes.size() == 1U);
    return *hashes.begin();
  }

  static void answer(uint64_t state, const SampleRequest& request, SampleResults& results) {
    const auto candidate = [&](int32_t token) {
      return Candidate{token, logprob_of(state, token), logprob_of(state, token)};
    };
    std::vector<Candidate> ranked(kVocab);
    for (int32_t token = 0; token < kVocab; ++token) ranked[token] = candidate(token);
    std::ranges::stable_sort(ranked, std::greater(), &Candidate::score);
    results.alternatives.insert(results.alternatives.end(), ranked.begin(),
                                ranked.begin() + request.alternatives);
    const int32_t token =
        request.kind == SampleKind::Score ? request.token : draw(state, request.sample, request.position);
    results.winners.push_back(request.kind == SampleKind::Rank ? ranked[0] : candidate(token));
  }

  SchedulerOptions options_;
  int depth_;
  bool runs_ahead_;
  PerCache<std::vector<std::array<uint64_t, kPageTokens>>> blocks_;
  std::map<int32_t, std::array<Count, kVocab>> tables_;
  std::vector<uint64_t> logits_;
  std::vector<Candidate> latest_;
  std::deque<SampleResults> pending_;
};

// The end token, and texts that overlap, for stop strings and grammars.
class ToyTokenizer final : public Tokenizer {
 public:
  Tokens encode(std::string_view, bool) const override { return {}; }
  Tokens encode_pieces(const std::vector<std::string>&, bool) const override { return {}; }
  std::string_view bytes_of(int32_t token) const override { return kTexts.at(token); }
  bool adds_leading_space() const override { return false; }
  int32_t size() const override { return kVocab; }
  std::optional<int32_t> end_token() const override { return kEndToken; }
  bool is_special(int32_t token) const override { return token == kEndToken; }
  const NamedTokens& named_tokens() const override { return named_; }

 private:
  static constexpr std::array<std::string_view, kVocab> kTexts = {"<end>", "a", "b", "c", "d", "ab", "abc"};

  NamedTokens named_;
};

struct Rig {
  ToyTokenizer tokenizer;
  GrammarCache grammars{tokenizer, kVocab};
  ToyRunner runner;
  Engine engine;

  explicit Rig(const SchedulerOptions& options, int depth = 1, bool runs_ahead = false)
      : runner(options, depth, runs_ahead),
        engine(runner, options, {.vocab = kVocab, .end_tokens = {kEndToken}},
               {.vocab = kVocab, .max_length = 1 << 20, .has_tokenizer = true}, &tokenizer, &grammars) {}
};

enum class Toy { Attention, Recurrent, Hybrid, Window, Alternating };

inline CacheOptions caches_of(Toy toy, GroupSize pages, GroupSize window_pages, GroupSize slots,
                              bool prefix_reuse, int32_t window) {
  CacheOptions cache{.prefix_reuse = prefix_reuse, .window = window};
  if (toy != Toy::Recurrent && toy != Toy::Window) cache.groups[CacheKind::Pages] = pages;
  if (toy == Toy::Window || toy == Toy::Alternating) cache.groups[CacheKind::Window] = window_pages;
  if (toy == Toy::Recurrent || toy == Toy::Hybrid) cache.groups[CacheKind::Slots] = slots;
  return cache;
}

inline SchedulerOptions roomy(Toy toy, int64_t batch = 16) {
  return {.limits = {64, batch, 64, 128, 1 << 20, 1 << 20},
          .cache = caches_of(toy, {1024, 64}, {1024, 64}, {1024, 64}, true, 20)};
}

}  // namespace lockstep
