#include "job/file_formats.h"

#include <set>

#include "core/compression.h"
#include "core/error.h"

namespace lockstep {
namespace {

constexpr const char* kTableCommand =
    "python -m lockstep.table --model M --input FILE --template TEXT --output FILE";

bool is_table(const std::string& name) {
  static const std::set<std::string> kTables = {".csv", ".tsv", ".parquet", ".pq",     ".xlsx",
                                                ".xls", ".ods", ".arrow",   ".feather"};
  return kTables.contains(format_extension(name));
}

bool is_archive(const std::string& name) {
  static const std::set<std::string> kArchives = {".bz2", ".xz",  ".zip",  ".lz4", ".7z",
                                                  ".tar", ".tgz", ".zstd", ".gzip"};
  return kArchives.contains(format_extension(name));
}

}  // namespace

bool is_plain_text(const std::string& input_name) { return format_extension(input_name) == ".txt"; }

bool is_json_lines(const std::string& input_name) {
  const std::string extension = format_extension(input_name);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

void check_input_name(const std::string& name) {
  if (is_table(name))
    fail_usage("{} is a table; expected JSON Lines or a .txt. To run a prompt over its rows: {}", name,
               kTableCommand);
  if (is_archive(name))
    fail_usage("{} is packed in a form that is not read; expected a plain file, .gz or .zst", name);
}

void check_first_bytes(const std::string& name, std::string_view bytes) {
  if (bytes.starts_with("PAR1\x15"))
    fail("{} is a Parquet table; expected text. To run a prompt over its rows: {}", name, kTableCommand);
  for (const auto& [magic, extension] : {std::pair{"\x1f\x8b", ".gz"}, {"\x28\xb5\x2f\xfd", ".zst"}}) {
    if (bytes.starts_with(magic))
      fail("{} is compressed; expected text. Unpack it, or give it a name that ends in {}", name, extension);
  }
}

void check_output_name(const std::string& name) {
  if (is_table(name))
    fail_usage("{} is a table's name, but results are JSON Lines. Name it .jsonl, or write a table with: {}",
               name, kTableCommand);
  if (is_compressed(name) || is_archive(name))
    fail_usage(
        "{} is a compressed file's name, but results are plain JSON Lines. Name it .jsonl, and compress it "
        "once it is finished",
        name);
}

}  // namespace lockstep
