#include "job/submit_line.h"

namespace lockstep {

void submit_line(Engine& engine, ParsedLine parsed, std::function<void(Label, std::vector<Result>)> done) {
  struct Gathering {
    Label label;
    std::vector<Result> results;
    size_t awaited;
    std::function<void(Label, std::vector<Result>)> done;
  };
  const size_t count = parsed.requests.size();
  if (count == 0) return done(std::move(parsed.label), {});
  const auto line = std::make_shared<Gathering>(
      Gathering{std::move(parsed.label), std::vector<Result>(count), count, std::move(done)});
  for (size_t i = 0; i < count; ++i) {
    engine.submit(std::move(parsed.requests[i]), [line, i](Result&& result) {
      line->results[i] = std::move(result);
      if (--line->awaited == 0) line->done(std::move(line->label), std::move(line->results));
    });
  }
}

}  // namespace lockstep
