// adapter_program MODEL ADAPTER ID...: prints the twelve tokens that greedily follow the ids.
#include <lockstep/lockstep.h>

#include <iostream>

int main(int argc, char** argv) {
  std::vector<int32_t> ids;
  for (int i = 3; i < argc; ++i) ids.push_back(std::stoi(argv[i]));
  lockstep::with_model({.model = argv[1], .device = "cpu", .dtype = "fp32", .lora = argv[2]},
                       [&](lockstep::Generator& generator) {
                         generator.submit(
                             {.input = ids, .max_tokens = 12, .temperature = 0, .ignore_eos = true},
                             [](const lockstep::Output& output) {
                               for (const int32_t id : output.token_ids) std::cout << id << ' ';
                             });
                       });
}
