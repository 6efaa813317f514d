// Written against lockstep.h of 8a46c3c, and never to be updated: library MODEL ID...
// It uses every member, and prints a line for each of five prompts.
#include <lockstep/lockstep.h>

#include <iostream>

int main(int argc, char** argv) {
  std::vector<int32_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(std::stoi(argv[i]));
  const std::vector<lockstep::Prompt> prompts = {
      {.input = ids, .max_tokens = 12, .temperature = 0, .ignore_eos = true},
      {"the tide", 12, 0.8F, 40, 0.9F, 1.3F, 18446744073709551615U, {"e"}, false},
      {.input = "the tide"},
      {.input = "", .max_tokens = 3},
      {.input = ids, .top_p = 2}};
  std::vector<lockstep::Output> outputs(prompts.size());
  const lockstep::ModelOptions options{argv[1], argv[1], "cpu", "fp32", "none", 1, 2};
  lockstep::with_model(options, [&](lockstep::Generator& generator) {
    for (size_t i = 0; i < prompts.size(); ++i)
      generator.submit(prompts[i],
                       [&outputs, i](lockstep::Output output) { outputs[i] = std::move(output); });
    generator.wait();
  });
  for (const auto& [error, text, token_ids, stopped] : outputs) {
    std::cout << error << "|" << text.size() << "|" << stopped << "|";
    for (const int32_t id : token_ids) std::cout << " " << id;
    std::cout << "\n";
  }
}
