// tokenize FOLDER --end-token prints the id of the end token, or null.
// tokenize FOLDER reads texts from stdin, each a JSON string on its own line, and prints {"ids", "text"} for
// each: its ids, and what they decode to. Times go to stderr. It serves the tests and
// scripts/compare_tokenizers.py. The family is the model_type in the folder's config.json, if it has one.

#include <iostream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/units.h"
#include "text/tokenizer.h"

using namespace lockstep;

namespace {

std::string family_of(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  if (!std::filesystem::exists(path)) return "";
  const Json config = read_json_file(path, 1 << 20);
  return config.value("text_config", config).value("model_type", "");
}

}  // namespace

int main(int argc, char** argv) try {
  const bool wants_end_token = argc == 3 && std::string_view(argv[2]) == "--end-token";
  if (argc != 2 && !wants_end_token) fail("usage: tokenize FOLDER < TEXTS, or tokenize FOLDER --end-token");
  const double start = now_seconds();
  const auto tokenizer = load_tokenizer(argv[1], family_of(argv[1]));
  if (!tokenizer) fail("{} holds no tokenizer", argv[1]);
  const double load_seconds = now_seconds() - start;
  if (wants_end_token) {
    const std::optional<int32_t> end_token = tokenizer->end_token();
    std::cout << (end_token ? std::to_string(*end_token) : "null") << "\n";
    return 0;
  }

  double encode_seconds = 0;
  double bytes = 0;
  for (std::string line; std::getline(std::cin, line);) {
    const std::string text = parse_json(line, "stdin");
    const double before = now_seconds();
    const std::vector<int32_t> ids = tokenizer->encode(text, true);
    encode_seconds += now_seconds() - before;
    bytes += text.size();
    std::string list;
    for (const int32_t id : ids) list += (list.empty() ? "" : ",") + std::to_string(id);
    std::cout << "{\"ids\":[" << list << "],\"text\":" << json_line(decode(*tokenizer, ids)) << "}\n";
  }
  std::cerr << fmt::format("loaded in {:.3f} s, encoded {} in {:.3f} s\n", load_seconds, format_bytes(bytes),
                           encode_seconds);
} catch (const Error& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
