#include "job/repeated_ids.h"

#include <xxhash.h>

#include <algorithm>
#include <queue>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr int64_t kRunEntries = 1 << 14;
constexpr int64_t kEntriesPerRead = 16;

}  // namespace

void RepeatFinder::add(std::string_view custom_id, int64_t line) {
  Entry& entry = latest_.emplace_back(Entry{XXH3_64bits(custom_id.data(), custom_id.size()), line});
  const size_t room = entry.id.size() - 1;
  custom_id.copy(entry.id.data(), room);
  if (custom_id.size() > room) std::fill_n(&entry.id[room - 3], 3, '.');
  if (std::ssize(latest_) < kRunEntries) return;
  if (!file_) file_ = File::temporary(folder_);
  std::ranges::sort(latest_);
  constexpr int64_t kRunBytes = kRunEntries * sizeof(Entry);
  file_->write_at(runs_++ * kRunBytes, latest_.data(), kRunBytes);
  latest_.clear();
}

Repeats RepeatFinder::finish() {
  // The queue holds a few entries of each run. When the last of them leaves, the next few are read.
  constexpr int64_t kNone = -1;
  using Queued =
      std::pair<Entry, int64_t>;  // With the number in the file of the entry to read next, or kNone.
  std::priority_queue<Queued, std::vector<Queued>, std::greater<>> queue;
  const auto read_from = [&](int64_t first) {
    std::array<Entry, kEntriesPerRead> entries;
    file_->read_at(first * sizeof(Entry), entries.data(), sizeof(entries));
    const int64_t next = first + kEntriesPerRead;
    for (const Entry& entry : entries) {
      queue.emplace(entry, &entry == &entries.back() && next % kRunEntries != 0 ? next : kNone);
    }
  };
  for (const Entry& entry : latest_) queue.emplace(entry, kNone);
  for (int64_t run = 0; run < runs_; ++run) read_from(run * kRunEntries);

  Repeats repeats;
  int64_t first_line = INT64_MAX;
  for (Entry before; !queue.empty();) {
    const auto [entry, next] = queue.top();
    queue.pop();
    if (next != kNone) read_from(next);
    if (entry.hash == before.hash && entry.id == before.id) {
      ++repeats.count;
      if (entry.line < first_line) {
        first_line = entry.line;
        repeats.first = fmt::format("custom_id {} is on lines {} and {}", printable(entry.id.data()),
                                    before.line, entry.line);
      }
    }
    before = entry;
  }
  return repeats;
}

}  // namespace lockstep
