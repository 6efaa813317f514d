#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "core/file.h"

namespace lockstep {

struct Line {
  int64_t number = 0;  // From 1, counting blank lines too.
  std::string text;    // Only its start, if it is too long.
  bool too_long = false;
  bool terminated = true;  // False for a last line that has no line end.
};

enum class LineEnds {
  Usual,        // LF or CRLF; but CR in a text that has no LF within the longest line's length.
  EveryReturn,  // LF, CRLF and CR alike.
};

// Gives the next bytes of a text, or none at its end.
using ByteSource = std::function<std::string()>;

// From `offset` on, in blocks of one size. The file must be regular, and outlive the source.
ByteSource bytes_of_file(const File& file, int64_t offset = 0, int64_t block_bytes = 256 << 10);
// As they come, from any file. It ends soon after another thread sets `cancelled`. Both must outlive the
// source.
ByteSource bytes_of_stream(const File& file, const std::atomic<bool>& cancelled);
ByteSource bytes_of_text(std::string text);

// Reads lines as they arrive, in bounded memory. Blank lines and byte order marks are dropped.
class LineReader {
 public:
  // `name` is for messages.
  LineReader(ByteSource source, std::string name, int64_t longest_line, LineEnds ends = LineEnds::Usual);
  // For a file of results, whose lines have no limit.
  explicit LineReader(const File& file);

  std::optional<Line> next();
  // The bytes up to the end of the last line given.
  int64_t offset() const { return consumed_ + position_; }

 private:
  bool read_more();
  bool refill();
  void find_line_ends();
  std::optional<Line> next_raw();

  ByteSource source_;  // Null after the end.
  std::string name_;
  int64_t longest_line_;
  LineEnds ends_;
  std::string buffer_;
  size_t position_ = 0;
  int64_t consumed_ = 0;  // Before the buffer.
  int64_t number_ = 0;
  bool after_return_ = false;
};

// Of a small file that is in memory, with any line ends. Throws, naming it, if it is not UTF-8 text.
LineReader lines_of(std::string_view content, const std::string& name);

std::string_view trim(std::string_view text, std::string_view characters = " \t");

// Drops a pair of double quotes around the whole text.
std::string_view unquote(std::string_view text);

}  // namespace lockstep
