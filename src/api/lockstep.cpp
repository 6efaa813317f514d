#include "lockstep/lockstep.h"

#include <ctime>
#include <nlohmann/json.hpp>

#include "core/exit_status.h"
#include "job/front_end.h"
#include "job/submit_line.h"
#include "protocol/request_outline.h"
#include "protocol/result_line.h"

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

OrderedJson as_request(const Chat& chat) {
  OrderedJson request = {{"messages", OrderedJson::array()}};
  for (const Message& message : chat.messages)
    request["messages"].push_back({{"role", message.role}, {"content", message.content}});
  if (chat.max_tokens) request["max_tokens"] = *chat.max_tokens;
  if (chat.temperature) request["temperature"] = *chat.temperature;
  if (chat.seed) request["seed"] = *chat.seed;
  if (!chat.json_schema.empty()) request["structured_outputs"]["json"] = chat.json_schema;
  return request;
}

Output output_of(const Label& label, std::vector<Result> results, const Tokenizer* tokenizer) {
  if (!label.error.empty()) return {.error = label.error};
  if (!results[0].error.empty()) return {.error = std::move(results[0].error)};
  Completion& completion = results[0].completions[0];
  if (label.reply)
    completion.text =
        read_reply(completion, *label.reply, *tokenizer, label.skips_special).content.value_or("");
  return {.text = std::move(completion.text),
          .token_ids = std::move(completion.tokens),
          .stopped = completion.finish_reason == FinishReason::Stop};
}

class EngineGenerator final : public Generator {
 public:
  EngineGenerator(Engine& engine, const RequestParser& parser, const ResultFormat& format)
      : engine_(engine), parser_(parser), format_(format) {}

  void submit(const Prompt& prompt, std::function<void(Output)> done) override {
    submit_for_output(as_request(prompt), std::move(done));
  }

  void chat(const Chat& chat, std::function<void(Output)> done) override {
    submit_for_output(as_request(chat), std::move(done));
  }

  void request(std::string_view json, std::function<void(std::string)> done) override {
    const int64_t position = submitted_++;
    const RequestOutline outline = outline_request(json);
    const InputLine input{{position + 1, std::string(json), std::ssize(json) > kLongestRequestLine},
                          position,
                          position,
                          outline.custom_id.empty() ? fmt::format("\"{}\"", position) : outline.custom_id,
                          outline.enveloped()};
    submit_when_wanted(parser_.parse(input), [&format = format_, done = std::move(done)](
                                                 const Label& label, const std::vector<Result>& results) {
      done(format_result(label, results, format).text);
    });
  }

  void wait() override {
    while (!engine_.idle()) engine_.step();
  }

 private:
  void submit_for_output(const OrderedJson& request, std::function<void(Output)> done) {
    submit_when_wanted(parser_.parse(request, submitted_++),
                       [tokenizer = format_.tokenizer, done = std::move(done)](const Label& label,
                                                                               std::vector<Result> results) {
                         done(output_of(label, std::move(results), tokenizer));
                       });
  }

  void submit_when_wanted(ParsedLine parsed, std::function<void(Label, std::vector<Result>)> done) {
    while (!parsed.requests.empty() && !engine_.idle() && !engine_.wants_requests()) engine_.step();
    submit_line(engine_, std::move(parsed), std::move(done));
  }

  Engine& engine_;
  const RequestParser& parser_;
  const ResultFormat& format_;  // It outlives this, as callbacks do.
  int64_t submitted_ = 0;
};

void run(World& world, const ModelOptions& model, const std::function<void(Generator&)>& use) {
  RunOptions options;
  options.model = model.model;
  options.lora = model.lora;
  options.tokenizer = model.tokenizer;
  options.device = device_named(model.device);
  options.dtype = dtype_named(model.dtype);
  options.quantization = quantization_named(model.quantize);
  options.speculation = speculation_named(model.speculate);
  options.threads = model.threads;
  options.max_batch = model.max_batch;
  options.watchdog_seconds = 0;  // The other ranks wait for as long as `use` likes.
  Session session(world, options);
  const ResultFormat format{{std::time(nullptr), model.model}, session.tokenizer()};
  const ChatOptions chat{
      .template_source = model.chat_template.empty() ? "" : read_chat_template_file(model.chat_template),
      .time = TemplateTime::local(format.stamp.created)};
  FrontEnd front(session, {}, chat, false);
  session.run([&](Engine& engine) {
    EngineGenerator generator(engine, front.parser, format);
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
