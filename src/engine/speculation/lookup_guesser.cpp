#include "engine/speculation/lookup_guesser.h"

#include <algorithm>
#include <bit>

#include "engine/speculation/forced_tokens.h"
#include "engine/speculation/hit_rates.h"
#include "text/grammar/time_limit.h"

namespace lockstep {
namespace {

// An index takes 22 bytes for each token that it can hold.
constexpr int64_t kEarlierTokens = 1 << 18;
constexpr int64_t kMostOwnTokens = 1 << 16;
constexpr int64_t kRoomForOutput = 2048;
// The end of a prompt is kept with its output, so that outputs' first tokens can be guessed too.
constexpr int64_t kKeptOfPrompt = 4;
// A copy that was broken off, as by a corrected word, is sought again within this many tokens.
constexpr int64_t kLongestSkip = 12;
// Of tokens that came while no guess was wanted, only this many are learnt from.
constexpr int64_t kMostLearnt = 32;
constexpr float kWeightOfLatestHit = 0.15F;
// A user's own EBNF may be so ambiguous that masks for wrong guesses would hold up the whole batch. A sample
// whose search for guesses once takes longer than this gets no more.
constexpr double kSlowestSearchSeconds = 5e-3;

// What all samples of a job draw on.
struct JobKnowledge {
  int64_t vocab;
  const Tokenizer* tokenizer;
  SuffixIndex earlier_outputs{kEarlierTokens};
  HitRates rates;
};

// Where a sample stands, after its own tokens or after guessed ones.
struct Trail {
  Suffix suffix;
  std::optional<int64_t> copied;  // The position in its own text of the token that it last copied.
  float recent_hits = 0.3F;
};

// One for each of kGuessSources.
using Continuations = std::array<std::optional<Continuation>, kGuessSources.size()>;

class SampleLookup final : public SampleGuesser {
 public:
  SampleLookup(JobKnowledge& job, const Request& request)
      : job_(job),
        has_ebnf_(request.decoding.grammar.kind == GrammarSpec::Kind::Ebnf),
        own_(std::bit_ceil<uint64_t>(
            std::min(kMostOwnTokens,
                     std::ssize(request.prompt) + std::min(request.decoding.max_tokens, kRoomForOutput)))) {}

  std::vector<Guess> guess(const Hypothesis& hypothesis, const GuessLimits& limits) override {
    if (gave_up_) return {};
    catch_up(hypothesis);
    std::vector<Guess> guesses;
    try {
      extend(hypothesis, limits, guesses);
    } catch (const GrammarError&) {
      gave_up_ = true;  // If the sample really gets that far, it meets the error itself.
    }
    return guesses;
  }

 private:
  void catch_up(const Hypothesis& hypothesis) {
    const History& history = hypothesis.history();
    const int64_t first_learnt = history.size() - std::min(hypothesis.length(), kMostLearnt);
    for (seen_ = std::max(seen_, history.size() - kMostOwnTokens); seen_ < history.size(); ++seen_) {
      const int32_t token = history[seen_];
      if (seen_ < first_learnt) {
        trail_.suffix.push(token);
      } else {
        learn(token);
      }
      own_.append(token);
    }
  }

  void learn(int32_t token) {
    const Continuations found = look_up(trail_);
    const std::optional<Guess> best = likeliest(trail_, found, {});
    for (size_t i = 0; i < found.size(); ++i) {
      if (const std::optional<Continuation>& one = found[i])
        job_.rates.note({kGuessSources[i], *one, trail_.recent_hits}, one->token == token);
    }
    advance(trail_, found, token, best && best->token == token);
  }

  void extend(const Hypothesis& hypothesis, const GuessLimits& limits, std::vector<Guess>& guesses) {
    std::optional<grammar::TimeLimit> time_limit;
    if (has_ebnf_) time_limit.emplace(kSlowestSearchSeconds);
    Trail trail = trail_;
    std::optional<Hypothesis> ahead;  // Copied only once there is a guess.
    std::vector<uint32_t> mask(hypothesis.has_mask() ? mask_words(job_.vocab) : 0);
    for (float chance = 1; std::ssize(guesses) < limits.most;) {
      if (!mask.empty()) (ahead ? *ahead : hypothesis).fill_mask(mask);
      gave_up_ = time_limit && time_limit->passed();
      if (gave_up_) return;
      const Continuations found = look_up(trail);
      const std::optional<Guess> next = likeliest(trail, found, mask);
      if (!next) return;
      chance *= next->chance;
      if (chance < limits.least_chance) return;
      if (!ahead) ahead = hypothesis;
      ahead->append_guess(next->token);
      if (ahead->finished()) return;  // Nothing is sampled after it, so it need not run.
      guesses.push_back({next->token, chance});
      advance(trail, found, next->token, true);
    }
  }

  Continuations look_up(const Trail& trail) const {
    const int64_t next = trail.copied.value_or(0) + 1;
    return {trail.copied ? own_.continuation_within(trail.suffix, next, next + kLongestSkip) : std::nullopt,
            own_.continuation(trail.suffix), job_.earlier_outputs.continuation(trail.suffix)};
  }

  // An empty mask allows all tokens.
  std::optional<Guess> likeliest(const Trail& trail, const Continuations& found,
                                 std::span<const uint32_t> mask) const {
    std::optional<Guess> best = forced_token(mask, job_.tokenizer);
    for (size_t i = 0; i < found.size(); ++i) {
      const std::optional<Continuation>& one = found[i];
      if (!one || (!mask.empty() && !mask_allows(mask, one->token))) continue;
      const float chance = job_.rates.chance({kGuessSources[i], *one, trail.recent_hits});
      if (!best || chance > best->chance) best = {one->token, chance};
    }
    return best;
  }

  static void advance(Trail& trail, const Continuations& found, int32_t token, bool hit) {
    const auto& [copy, own, earlier] = found;
    const int32_t copy_matched = copy && copy->token == token ? copy->matched : 0;
    // One token in common is too little to take another place for the one that is being copied.
    if (own && own->token == token && own->matched > std::max(copy_matched, 1)) {
      trail.copied = own->position;
    } else if (copy && copy_matched > 0) {
      trail.copied = copy->position;
    }
    trail.suffix.push(token);
    trail.recent_hits += kWeightOfLatestHit * ((hit ? 1.0F : 0.0F) - trail.recent_hits);
  }

  JobKnowledge& job_;
  bool has_ebnf_;
  bool gave_up_ = false;
  SuffixIndex own_;
  int64_t seen_ = 0;  // Tokens of the history.
  Trail trail_;       // After those.
};

class LookupGuesser final : public Guesser {
 public:
  LookupGuesser(int64_t vocab, const Tokenizer* tokenizer) : job_{vocab, tokenizer} {}

  std::unique_ptr<SampleGuesser> follow(const Request& request, int32_t /*index*/) override {
    return std::make_unique<SampleLookup>(job_, request);
  }

  void note_output(const Hypothesis& finished) override {
    const History& history = finished.history();
    const int64_t first = std::max<int64_t>(0, history.size() - finished.length() - kKeptOfPrompt);
    for (int64_t position = first; position < history.size(); ++position)
      job_.earlier_outputs.append(history[position]);
    job_.earlier_outputs.end_text();
  }

 private:
  JobKnowledge job_;
};

}  // namespace

std::unique_ptr<Guesser> make_lookup_guesser(int64_t vocab, const Tokenizer* tokenizer) {
  return std::make_unique<LookupGuesser>(vocab, tokenizer);
}

}  // namespace lockstep
