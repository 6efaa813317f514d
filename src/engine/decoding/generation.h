#pragma once

#include <functional>

#include "engine/decoding/guesser.h"
#include "engine/decoding/hypothesis.h"
#include "engine/scheduling/scheduler.h"

namespace lockstep {

// Whom the answer to one sample request is for.
struct SampleOwner {
  enum class Purpose { PromptScore, NextToken, Alternatives };
  uint64_t request_id = 0;
  int32_t index = 0;  // Of the sample or beam.
  Purpose purpose = Purpose::NextToken;
  int32_t guesses_before = 0;  // How many guessed tokens its row takes for granted.
};

// The sample requests of one step.
struct StepSamples {
  SampleBatch batch;
  std::vector<SampleOwner> owners;  // One for each of batch.requests.
  // Whether the next step may be planned before the answers are back. Beams and guesses turn this off, since
  // the answers decide which tokens run next.
  bool next_may_run_ahead = false;
};

// One request in progress. It owns the request's sequences, says what to sample from their logits, and grows
// them by the answers, which come in the order requested.
class Generation {
 public:
  using OnText = std::function<void(std::string_view)>;

  struct Setting {
    Scheduler& scheduler;
    CountTables& tables;
    const DecodingContext& context;
    uint64_t id;
  };

  // Throws an Error if the request's grammar is refused.
  static std::unique_ptr<Generation> start(const Setting& setting, Request request, OnText on_text);
  virtual ~Generation() = default;

  // Adds at most two sample requests for row `row` of a step's logits, which follows the token at
  // output.position. A step may have several rows of one sequence.
  void request_samples(const Scheduler::Output& output, int32_t row, StepSamples& step);
  // False for a row that follows a wrong guess. Its answer must be left out.
  virtual bool awaits(const SampleOwner& /*owner*/) const { return true; }
  void answer(const SampleOwner& owner, const Candidate& result, std::span<const Candidate> alternatives);
  // What may follow the tokens of one of its sequences. Needs DecodingContext::guesser.
  virtual std::vector<Guess> guess(int32_t /*index*/, const GuessLimits& /*limits*/) { return {}; }

  bool done() const;
  virtual int64_t unfinished_sequences() const = 0;
  Result take_result();

 protected:
  Generation(const Setting& setting, Request request);

  // As request_samples() and answer(), for the rows that give generated tokens.
  virtual void request_next(const Scheduler::Output& output, int32_t row, StepSamples& step) = 0;
  virtual void answer_next(const SampleOwner& owner, const Candidate& result,
                           std::span<const Candidate> alternatives) = 0;
  // For logits that are not finite. Returns whether guesses may be to blame, and the row will come again.
  virtual bool retry_without_guesses(const SampleOwner& /*owner*/) { return false; }
  virtual std::vector<Completion> take_completions() = 0;

  // A new sequence that holds the prompt. Number 0 also gives the prompt's scores, if they are wanted.
  Scheduler::Handle add_sequence(int32_t index, int32_t batch_slots);
  // `edited` is the hypothesis whose penalties and bans apply, if any do. Unless the request has a table,
  // its penalties go as edits. After guesses, a GrammarError is thrown, and does not fail the request.
  void add_sample_request(SampleRequest request, const SampleOwner& owner, const Hypothesis* edited,
                          StepSamples& step);
  int32_t alternative_count(int64_t wanted) const;
  const Decoding& decoding() const { return request_.decoding; }

  Setting setting_;
  Request request_;
  Hypothesis start_;  // The prompt, with nothing generated.

 private:
  // Returns where it begins.
  int32_t add_mask(const Hypothesis& hypothesis, const SampleOwner& owner, std::vector<uint32_t>& masks);

  Result result_;
  Scheduler::Handle scorer_;  // The sequence of a request that only scores its prompt.
};

std::unique_ptr<Generation> start_sampling(const Generation::Setting& setting, Request request,
                                           Generation::OnText on_text);
std::unique_ptr<Generation> start_beam_search(const Generation::Setting& setting, Request request);

}  // namespace lockstep
