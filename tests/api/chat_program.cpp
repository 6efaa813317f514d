// chat_program MODEL: prints a line for each of three chats, and then the result of each line of its input.
#include <lockstep/lockstep.h>

#include <iostream>

int main(int /*argc*/, char** argv) {
  std::vector<std::string> lines(3);
  lockstep::with_model(
      {.model = argv[1], .device = "cpu", .dtype = "fp32"}, [&](lockstep::Generator& generator) {
        const std::vector<lockstep::Message> hello = {{"user", "Why are there tides?"}};
        const std::vector<lockstep::Chat> chats = {
            {.messages = hello, .temperature = 0},
            {.messages = hello, .seed = 1, .json_schema = R"({"enum": ["ebb"]})"},
            {.messages = {{"user", "\xff"}}}};
        for (size_t i = 0; i < chats.size(); ++i) {
          generator.chat(chats[i], [&lines, i](const lockstep::Output& output) {
            lines[i] = output.error + "|" + std::to_string(output.token_ids.size()) + "|" +
                       (i == 1 ? output.text : "") + "\n";
          });
        }
        for (std::string line; std::getline(std::cin, line);) {
          lines.emplace_back();
          generator.request(
              line, [&lines, i = lines.size() - 1](std::string result) { lines[i] = std::move(result); });
        }
      });
  for (const std::string& line : lines) std::cout << line;
}
