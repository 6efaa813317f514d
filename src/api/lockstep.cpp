#include "lockstep/lockstep.h"

#include <nlohmann/json.hpp>

#include "core/exit_status.h"
#include "engine/runtime/session.h"
#include "protocol/request_parser.h"

namespace lockstep {
namespace {

OrderedJson as_request(const Prompt& prompt) {
  return {{"prompt", std::visit([](const auto& input) { return OrderedJson(input); }, prompt.input)},
          {"max_tokens", prompt.max_tokens},
          {"temperature", prompt.temperature},
          {"top_k", prompt.top_k},
          {"top_p", prompt.top_p},
          {"repetition_penalty", prompt.repetition_penalty},
          {"seed", prompt.seed ? OrderedJson(*prompt.seed) : OrderedJson()},
          {"stop", prompt.stop},
          {"ignore_eos", prompt.ignore_eos}};
}

Output output_of(Result result) {
  if (!result.error.empty()) return {.error = std::move(result.error)};
  Completion& completion = result.completions[0];
  return {.text = std::move(completion.text),
          .token_ids = std::move(completion.tokens),
          .stopped = completion.finish_reason == FinishReason::Stop};
}

class EngineGenerator final : public Generator {
 public:
  EngineGenerator(Engine& engine, const RequestParser& parser) : engine_(engine), parser_(parser) {}

  void submit(const Prompt& prompt, std::function<void(Output)> done) override {
    ParsedLine parsed = parser_.parse(as_request(prompt), submitted_++);
    if (!parsed.label.error.empty()) return done({.error = parsed.label.error});
    while (!engine_.idle() && !engine_.wants_requests()) engine_.step();
    engine_.submit(std::move(parsed.requests[0]),
                   [done = std::move(done)](Result&& result) { done(output_of(std::move(result))); });
  }

  void wait() override {
    while (!engine_.idle()) engine_.step();
  }

 private:
  Engine& engine_;
  const RequestParser& parser_;
  int64_t submitted_ = 0;
};

void run(World& world, const ModelOptions& model, const std::function<void(Generator&)>& use) {
  RunOptions options;
  options.model = model.model;
  options.tokenizer = model.tokenizer;
  options.device = device_named(model.device);
  options.dtype = dtype_named(model.dtype);
  options.quantization = quantization_named(model.quantize);
  options.threads = model.threads;
  options.max_batch = model.max_batch;
  options.watchdog_seconds = 0;  // The other ranks wait for as long as `use` likes.
  Session session(world, options);
  const RequestParser parser({}, false,
                             {session.tokenizer(), session.request_limits(), session.info().start_token});
  session.run([&](Engine& engine) {
    EngineGenerator generator(engine, parser);
    use(generator);
  });
}

}  // namespace

void with_model(const ModelOptions& options, const std::function<void(Generator&)>& use) {
  static World world;  // MPI starts only once in a process.
  try {
    run(world, options, use);
  } catch (const PeerFailure&) {
    world.fail_with_peer();
  } catch (const std::exception& error) {
    if (world.size() == 1) throw;
    world.fail(kExitFailed, error.what());
  }
}

}  // namespace lockstep
