#pragma once

#include "protocol/result_line.h"

namespace lockstep {

// Finished results that wait on disk for an earlier one. A line of the side file is
//   <checksum> <place> <1 for an error record, else 0> <the result>
// where the checksum is the XXH3 of all that follows its space. Where each line lies is in a second, nameless
// file, so memory does not grow with their number.
class PendingResults {
 public:
  // With an empty `path` the side file is nameless too. `first` is the place that the output needs next.
  PendingResults(std::filesystem::path path, int64_t first);

  struct Record {
    int64_t place = 0;
    bool failed = false;
    std::string_view result;  // Without its newline.
  };
  using Visitor = std::function<void(const Record&)>;
  static void read(const File& side_file, const Visitor& visit);  // Passes over torn and damaged lines.
  // Replaces the side file by the records that `supply` gives to its visitor. The old file keeps its name
  // until the new one is whole.
  void refill(const std::function<void(const Visitor&)>& supply);

  int64_t count() const { return store_ ? store_->count : 0; }
  void add(const ResultLine& line);
  // The text of the result at the place that the output needs next, if it is here.
  std::optional<std::string> take(int64_t place);
  // Call it only when all before `first` are synced in the output, since it may drop them here.
  void sync(int64_t first);

 private:
  struct Store {
    File lines;
    File extents;  // One for each place from `first` on; zeros where there is no result.
    int64_t first = 0;
    int64_t bytes = 0;
    // Of the lines not yet taken.
    int64_t count = 0;
    int64_t waiting_bytes = 0;

    void add(const Record& record);
  };
  Store open_store(const std::filesystem::path& path) const;
  void compact();

  std::filesystem::path path_;
  int64_t first_;
  std::optional<Store> store_;  // None while nothing waits.
  bool unsynced_ = false;
};

}  // namespace lockstep
