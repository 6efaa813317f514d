#pragma once

#include "protocol/result_line.h"

namespace lockstep {

// The results that a job has from its earlier runs.
struct KeptResults {
  std::vector<bool> answered;  // By position.
  int64_t results = 0;
  int64_t errors = 0;

  void add(int64_t position, bool failed);
};

// Finished results that wait on disk for an earlier one. A line of the side file is
//   <checksum> <position> <1 for an error record, else 0> <the result>
// where the checksum is the XXH3 of all that follows its space. Where each line lies is in a second, nameless
// file, so memory does not grow with their number.
class PendingResults {
 public:
  // With an empty `path` the side file is nameless too. `first` is the position that the output needs next.
  PendingResults(std::filesystem::path path, int64_t first);

  // Takes over the whole lines of an earlier run's side file, and adds them to `kept`.
  void recover(KeptResults& kept);

  int64_t count() const { return store_ ? store_->count : 0; }
  void add(const ResultLine& line);
  // The text of the result at the position that the output needs next, if it is here.
  std::optional<std::string> take(int64_t position);
  // Call it only when all before `first` are synced in the output, since it may drop them here.
  void sync(int64_t first);

 private:
  struct Store {
    File lines;
    File places;  // One for each position from `first` on; zeros where there is no result.
    int64_t first = 0;
    int64_t bytes = 0;
    // Of the lines not yet taken.
    int64_t count = 0;
    int64_t waiting_bytes = 0;

    void add(int64_t position, std::string_view record);
  };
  Store open_store(const std::filesystem::path& path) const;
  void rewrite(const File& old_lines, KeptResults* kept);

  std::filesystem::path path_;
  int64_t first_;
  std::optional<Store> store_;  // None while nothing waits.
  bool unsynced_ = false;
};

}  // namespace lockstep
