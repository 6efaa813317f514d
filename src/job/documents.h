#pragma once

#include "core/lines.h"

namespace lockstep {

struct Document {
  int64_t line = 1;
  std::string custom_id;  // As JSON, or empty.
  std::string text;
  std::string error;  // Why the line has no text, if it has none.
};

// The texts of a file: each line's `text` in JSON Lines, and otherwise the whole file as one.
class Documents {
 public:
  explicit Documents(const std::string& name);  // "-" is JSON Lines on standard input.
  Documents(const Documents&) = delete;

  std::optional<Document> next();
  void cancel() { cancelled_ = true; }  // From any thread: a next() that waits for a stream returns soon.

 private:
  File file_;
  std::atomic<bool> cancelled_ = false;
  std::optional<LineReader> lines_;
  std::optional<Document> whole_;
};

}  // namespace lockstep
