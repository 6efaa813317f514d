#pragma once

#include <functional>

#include "engine/hypothesis.h"
#include "engine/scheduler.h"

namespace lockstep {

// What a generation needs to recognise the answer to one of its choices.
struct Ticket {
  enum class Purpose { PromptScore, NextToken, Alternatives };
  Purpose purpose = Purpose::NextToken;
  int32_t lane = 0;
};

// One request in progress. It owns the request's sequences, says what to choose from their logits, and
// grows them by the answers, which come in the order asked.
class Generation {
 public:
  using OnText = std::function<void(std::string_view)>;

  struct Setting {
    Scheduler& scheduler;
    const DecodingContext& context;
    uint64_t id;
  };

  static std::unique_ptr<Generation> start(const Setting& setting, Request request, OnText on_text);
  virtual ~Generation() = default;

  // Adds choices, at most two, for row `row` of the logits, and a ticket for each. With `may_chain` the
  // sequence may go on from a chosen_token(). Returns false if it must wait for the answer instead.
  bool ask(const Scheduler::Output& output, int32_t row, bool may_chain, Choices& choices,
           std::vector<Ticket>& tickets);
  // False if a chained step ran a sequence past its end. That answer is to be dropped, even if it is an
  // error.
  virtual bool awaits(const Ticket& /*ticket*/) const { return true; }
  void answer(const Ticket& ticket, const Candidate& result, std::span<const Candidate> alternatives);

  bool done() const;
  virtual int64_t unfinished_sequences() const = 0;
  Result take_result();

 protected:
  Generation(const Setting& setting, Request request);

  virtual bool ask_next(Sequence& sequence, int32_t row, bool may_chain, Choices& choices,
                        std::vector<Ticket>& tickets) = 0;
  virtual void answer_next(const Ticket& ticket, const Candidate& result,
                           std::span<const Candidate> alternatives) = 0;
  virtual std::vector<Completion> take_completions() = 0;

  // A sequence of the prompt. The first also gives the prompt's scores, if they are wanted.
  Scheduler::Handle add_sequence(int32_t lane, int32_t seats);
  // Adds `choice` with the hypothesis's edits for its generated token number `index`.
  static void add_choice(Choice choice, const Hypothesis& hypothesis, int64_t index, Choices& choices);
  int32_t alternative_count(int64_t wanted) const;
  const Decoding& decoding() const { return request_.decoding; }

  Setting setting_;
  Request request_;
  Hypothesis start_;  // The prompt, with nothing generated.

 private:
  Result result_;
  Scheduler::Handle scorer_;  // Where nothing is to be generated.
};

std::unique_ptr<Generation> start_sampling(const Generation::Setting& setting, Request request,
                                           Generation::OnText on_text);
std::unique_ptr<Generation> start_beam_search(const Generation::Setting& setting, Request request);

}  // namespace lockstep
