#include "job/perplexity.h"

#include <cmath>
#include <deque>
#include <future>
#include <nlohmann/json.hpp>
#include <numbers>
#include <thread>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "job/documents.h"
#include "job/replicas.h"
#include "protocol/scoring.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using Print = std::function<void(std::string_view)>;

constexpr size_t kMostUnprintedBytes = 1 << 20;
constexpr int64_t kWindowWithoutLimit = 2048;  // For a model such as Mamba. It is the harness's.

struct Score {
  double logprob = 0;
  int64_t tokens = 0;
  int64_t bytes = 0;

  double perplexity() const { return std::exp(-logprob / tokens); }
  double bits_per_byte() const { return -logprob / bytes / std::numbers::ln2; }
  // What is undefined for an empty text becomes null.
  void add_to(OrderedJson& json) const {
    json.update({{"logprob", logprob},
                 {"tokens", tokens},
                 {"bytes", bytes},
                 {"perplexity", perplexity()},
                 {"bits_per_byte", bits_per_byte()}});
  }
};

// Cuts documents into windows, and prints each document once its windows and all earlier ones are scored.
// Reading, tokenizing and printing may take any time, so other threads do them while the engine goes on.
class RollingScorer final : public ResultSink {
 public:
  RollingScorer(Documents& documents, Session& session, const PerplexityOptions& options, const Print& print)
      : documents_(documents),
        tokenizer_(*session.tokenizer()),
        options_(options),
        print_(print),
        prefix_(prefix_token(&tokenizer_, session.info().start_token)) {
    read_ahead();
  }
  RollingScorer(const RollingScorer&) = delete;
  ~RollingScorer() override { documents_.cancel(); }

  bool has_more() const { return next_.valid() || scored_ < std::ssize(tokens_); }
  bool all_printed() const { return open_.empty() && unprinted_.empty() && !printing_.valid(); }

  // Nothing at the end, or if the next document is not ready.
  std::optional<ParsedLine> next_window() {
    while (scored_ == std::ssize(tokens_)) {
      if (!begin_document()) return std::nullopt;
    }
    // A last window that is short of new tokens reaches further back, so every window but the first is full.
    const int64_t end =
        std::min(std::ssize(tokens_), scored_ + (scored_ == 1 ? options_.window : options_.stride));
    const auto at = [&](int64_t index) { return tokens_.begin() + index; };
    const std::span context(at(std::max<int64_t>(end - options_.window - 1, 0)), at(scored_));
    const std::span scored(at(scored_), at(end));
    ParsedLine parsed{{.place = first_window_ + std::ssize(windows_),
                       .line = open_.back().document.line,
                       .custom_id = "null"},
                      {scoring_request(context, scored, 0)}};
    parsed.label.continuations = {{.tokens = {scored.begin(), scored.end()}}};
    windows_.emplace_back();
    scored_ = end;
    return parsed;
  }

  void add(Label label, std::vector<Result> results) override { add(format_result(label, results, {})); }
  void add(ResultLine line) override { windows_[line.place - first_window_] = std::move(line); }

  void print_finished() {
    while (!open_.empty()) {
      Open& oldest = open_.front();
      // In order, so that the sum is the same whichever window ended first.
      for (; oldest.unscored > 0 && !windows_.empty() && windows_.front();
           windows_.pop_front(), ++first_window_) {
        take_window(windows_.front().value(), oldest);
      }
      if (oldest.unscored > 0) break;
      unprinted_ += line_of(oldest);
      open_.pop_front();
    }
    if (printing_.valid() && printing_.wait_for(0s) == std::future_status::ready) printing_.get();
    if (!printing_.valid() && !unprinted_.empty())
      printing_ = std::async(std::launch::async, print_, std::exchange(unprinted_, {}));
  }

  int64_t finished_windows() const { return first_window_; }
  int64_t failed() const { return failed_; }

  void print_total() const {
    OrderedJson json = {{"documents", printed_ - failed_},
                        {"errors", failed_},
                        {"window", options_.window},
                        {"stride", options_.stride}};
    total_.add_to(json);
    print_(json_line(json) + "\n");
    if (total_.tokens > 0) {
      log::info("done: perplexity {:.4f} and {:.4f} bits per byte, over {} tokens of {} document(s)",
                total_.perplexity(), total_.bits_per_byte(), total_.tokens, printed_ - failed_);
    }
    if (failed_ > 0)
      log::warn("{} document(s) have an error record, and are left out of the total (exit status 3)",
                failed_);
  }

 private:
  struct Open {
    Document document;  // Without its text.
    Score score;
    int64_t unscored = 0;  // Windows.
  };

  struct Tokenized {
    Document document;  // Without its text.
    int64_t bytes = 0;
    Tokens tokens;
  };

  void read_ahead() {
    next_ = std::async(std::launch::async, [this]() -> std::optional<Tokenized> {
      std::optional<Document> document = documents_.next();
      if (!document) return std::nullopt;
      const std::vector<std::string> text = {std::exchange(document->text, {})};
      const bool add_special = options_.add_special_tokens && document->error.empty();
      return Tokenized{std::move(*document), std::ssize(text[0]),
                       encode_for_scoring(tokenizer_, text, add_special, prefix_)};
    });
  }

  bool begin_document() {
    print_finished();
    // The short wait lets many small documents fill one step.
    if (unprinted_.size() > kMostUnprintedBytes || !next_.valid() ||
        next_.wait_for(1ms) != std::future_status::ready)
      return false;
    std::optional<Tokenized> next = next_.get();
    if (!next) return false;
    read_ahead();
    const int64_t count = std::ssize(next->tokens);
    tokens_ = std::move(next->tokens);
    tokens_.insert(tokens_.begin(), prefix_);
    scored_ = 1;
    const int64_t windows =
        count == 0 ? 0 : 1 + ceil_div(std::max<int64_t>(count - options_.window, 0), options_.stride);
    open_.push_back({std::move(next->document), {.tokens = count, .bytes = next->bytes}, windows});
    return true;
  }

  static void take_window(const ResultLine& line, Open& open) {
    --open.unscored;
    if (line.outcome.failed()) {
      open.document.error = line.outcome.error.substr(line.outcome.error.find(": ") + 2);
    } else {
      open.score.logprob += Json::parse(line.text).at("choices").at(0).at("cumulative_logprob").get<double>();
    }
  }

  std::string line_of(const Open& open) {
    const Document& document = open.document;
    OrderedJson json = {{"line", document.line}};
    ++printed_;
    if (document.error.empty()) {
      open.score.add_to(json);
      total_ = {total_.logprob + open.score.logprob, total_.tokens + open.score.tokens,
                total_.bytes + open.score.bytes};
    } else {
      json["error"]["message"] = fmt::format("line {}: {}", document.line, document.error);
      ++failed_;
    }
    // The id goes in as raw text, since nlohmann::json would round a long number.
    const std::string id =
        document.custom_id.empty() ? "" : fmt::format("\"custom_id\": {}, ", document.custom_id);
    return json_line(json).insert(1, id) + "\n";
  }

  Documents& documents_;
  const Tokenizer& tokenizer_;
  const PerplexityOptions& options_;
  const Print& print_;
  int32_t prefix_;

  Tokens tokens_;       // The prefix token, and then the latest document's.
  int64_t scored_ = 0;  // The first of them that is in no window's scored part yet.
  std::deque<Open> open_;
  std::deque<std::optional<ResultLine>> windows_;  // From number first_window_ on; empty until it is scored.
  int64_t first_window_ = 0;
  int64_t printed_ = 0;
  int64_t failed_ = 0;
  Score total_;
  std::string unprinted_;
  std::future<void> printing_;
  std::future<std::optional<Tokenized>> next_;  // Not valid after the last.
};

PerplexityOptions with_window_settled(PerplexityOptions options, Session& session) {
  const RequestLimits limits = session.request_limits();
  const int64_t positions = session.info().max_positions;
  if (options.window == 0) options.window = positions > 0 ? positions : kWindowWithoutLimit;
  if (options.stride == 0) options.stride = options.window;
  if (options.window > limits.max_length) {
    fail_usage("the window has {} tokens; {} holds {}. Give a smaller --window", options.window,
               limits.length_set_by, limits.max_length);
  }
  if (options.stride > options.window)
    fail_usage("--stride must be at most the window, which is {}, found {}", options.window, options.stride);
  return options;
}

void score_all(World& world, Session& session, Engine& engine, RollingScorer& scorer, ProgressStyle style) {
  Dispatcher dispatcher(session, engine, scorer);
  Progress progress(style, 0, std::nullopt, "windows");
  while (scorer.has_more() || !scorer.all_printed()) {
    for (std::vector<int> replicas; !(replicas = dispatcher.replicas_with_room()).empty();) {
      std::optional<ParsedLine> window = scorer.next_window();
      if (!window) break;
      dispatcher.dispatch(replicas[0], {std::move(*window)});
    }
    if (engine.idle()) {
      world.check_peers();
      std::this_thread::sleep_for(500us);
    }
    engine.step();
    dispatcher.exchange();
    scorer.print_finished();
    if (progress.due()) progress.show(scorer.finished_windows(), dispatcher.stats().computed_tokens, 0);
  }
  dispatcher.dismiss();
}

}  // namespace

int64_t run_perplexity(World& world, const RunOptions& run, const PerplexityOptions& options,
                       const Print& print) {
  std::optional<Documents> documents;
  world.on_first_rank([&] { documents.emplace(options.input); });
  RunOptions sized = run;
  sized.max_length = options.window;
  Session session(world, sized);
  if (documents && session.tokenizer() == nullptr)
    fail("perplexity needs a tokenizer, and this model has none. Give --tokenizer");
  const PerplexityOptions settled = with_window_settled(options, session);
  int64_t failed = 0;
  session.run([&](Engine& engine) {
    if (!documents) return serve_dispatcher(world, session, engine, {});
    RollingScorer scorer(*documents, session, settled, print);
    score_all(world, session, engine, scorer, settled.progress);
    scorer.print_total();
    failed = scorer.failed();
  });
  return failed;
}

}  // namespace lockstep
