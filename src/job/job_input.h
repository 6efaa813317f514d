#pragma once

#include <atomic>

#include "core/lines.h"
#include "job/file_formats.h"
#include "job/line_hashes.h"
#include "job/repeated_ids.h"
#include "job/shard.h"
#include "protocol/request_parser.h"

namespace lockstep {

// Of the whole input, even for a shard.
struct InputDigest {
  int64_t requests = 0;
  int64_t chats = 0;           // Those of them that have messages.
  uint64_t text_hash = 0;      // Of the requests' lines, however they end.
  uint64_t numbered_hash = 0;  // Of their numbers too, which results hold.
};

File open_input(const std::string& name);  // "-" is standard input. Refuses a table by its name.

// A job's requests. A regular file is read through at once, and all that is read from it later is checked
// against that first reading. Anything else is a stream, which is read as the job goes.
class JobInput {
 public:
  struct Options {
    LineEnds line_ends = LineEnds::Usual;
    std::filesystem::path temporary_folder;
    bool may_refuse_json_as_text = true;
    Shard shard;
  };
  JobInput(File file, Options options);
  explicit JobInput(std::string json_lines);
  JobInput(const JobInput&) = delete;

  const std::optional<InputDigest>& digest() const { return digest_; }  // A stream has none.
  std::optional<int64_t> request_count() const;                         // Of those that next() gives.
  // Of a file, if there is a temporary_folder.
  const std::optional<LineHashes>& line_hashes() const { return line_hashes_; }

  // Nothing at the end, or soon after cancel(). Throws, and gives no altered line, if the file has changed.
  std::optional<InputLine> next();
  void rewind();                        // Not for a stream.
  void cancel() { cancelled_ = true; }  // From any thread.

  // Call it once all is read. Throws if the file that has the input's name is no longer what was read.
  void finish();
  // Known from the start, or for a stream after finish().
  const Repeats& repeats() const { return repeats_; }

 private:
  LineReader open_lines();
  ByteSource checked_bytes(const File& file);
  void survey();
  void check_format(const Line& first) const;
  InputLine identify(Line line, int64_t position) const;
  void count_repeats();

  std::optional<File> file_;
  std::string text_;  // In place of a file.
  Options options_;
  bool plain_text_ = false;
  int64_t start_ = 0;                   // Standard input may have been read in part.
  std::vector<uint64_t> block_hashes_;  // From the first reading; the last is of the empty block at the end.
  std::optional<InputDigest> digest_;
  std::optional<LineHashes> line_hashes_;
  bool may_give_ids_ = true;
  RepeatFinder repeat_finder_{options_.temporary_folder};
  Repeats repeats_;
  std::optional<LineReader> lines_;
  int64_t position_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace lockstep
