#pragma once

#include <optional>
#include <vector>

#include "core/lines.h"

namespace lockstep {

// A hash of each request's line and its number, by which --retry-errors knows the lines that were corrected.
// They are kept on disk, so memory stays flat. A saved file is one line that identifies the input, and then 8
// bytes for each request.
class LineHashes {
 public:
  explicit LineHashes(const std::filesystem::path& temporary_folder)
      : file_(File::temporary(temporary_folder)) {}
  // Nothing if the file is missing, or is another input's.
  static std::optional<LineHashes> open(const std::filesystem::path& path, const std::string& input);

  void add(const Line& line);
  void add_from(const LineHashes& other, int64_t place);  // `other` is from open().
  void save(const std::filesystem::path& path, const std::string& input) const;
  bool matches(int64_t place, const Line& line) const;  // For those from open().

 private:
  LineHashes(File file, int64_t start) : file_(std::move(file)), start_(start) {}

  void add_hash(const std::string& hash);

  File file_;
  int64_t start_ = 0;
  std::string unwritten_;
};

}  // namespace lockstep
