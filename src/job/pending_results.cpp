#include "job/pending_results.h"

#include <fcntl.h>

#include <utility>

#include "checkpoint/checksum.h"
#include "core/error.h"
#include "core/parse.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChecksumDigits = 16;
// The file is written anew once this much of it, and more than half, has gone to the output.
constexpr int64_t kLeastWasteBytes = 1 << 20;

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};

using Record = PendingResults::Record;

// `line` is without its newline. Nothing if it is torn or damaged.
std::optional<Record> read_record(std::string_view line) {
  if (line.size() <= kChecksumDigits) return std::nullopt;
  const std::string_view rest = line.substr(kChecksumDigits + 1);
  if (Checksum::of(rest) != line.substr(0, kChecksumDigits)) return std::nullopt;
  const size_t space = rest.find(' ');
  const std::optional<int64_t> place = parse_number<int64_t>(rest.substr(0, space));
  if (!place || space == rest.npos || rest.size() < space + 3) return std::nullopt;
  return Record{*place, rest[space + 1] == '1', rest.substr(space + 3)};
}

fs::path folder_of(const fs::path& path) { return path.empty() ? path : fs::absolute(path).parent_path(); }

}  // namespace

PendingResults::PendingResults(fs::path path, int64_t first) : path_(std::move(path)), first_(first) {}

PendingResults::Store PendingResults::open_store(const fs::path& path) const {
  return {path_.empty() ? File::temporary({}) : File(path, O_RDWR | O_CREAT | O_TRUNC),
          File::temporary(folder_of(path_)), first_};
}

void PendingResults::Store::add(const Record& record) {
  std::string line =
      fmt::format("{:{}} {} {:d} {}", "", kChecksumDigits, record.place, record.failed, record.result);
  line.replace(0, kChecksumDigits, Checksum::of(std::string_view(line).substr(kChecksumDigits + 1)));
  line += '\n';
  const Extent extent{bytes, std::ssize(line)};
  lines.write_at(extent.offset, line.data(), extent.bytes);
  extents.write_at((record.place - first) * sizeof(Extent), &extent, sizeof(Extent));
  bytes += extent.bytes;
  waiting_bytes += extent.bytes;
  ++count;
}

void PendingResults::add(const ResultLine& line) {
  if (!store_) {
    store_ = open_store(path_);
    if (!path_.empty()) sync_folder(folder_of(path_));
  }
  store_->add(
      {line.place, line.outcome.failed(), std::string_view(line.text).substr(0, line.text.size() - 1)});
  unsynced_ = true;
}

std::optional<std::string> PendingResults::take(int64_t place) {
  Extent extent;
  if (count() > 0)
    store_->extents.read_up_to((place - store_->first) * sizeof(Extent), &extent, sizeof(Extent));
  if (extent.bytes == 0) return std::nullopt;
  std::string line(extent.bytes, '\0');
  store_->lines.read_at(extent.offset, line.data(), extent.bytes);
  const std::optional<Record> record = read_record(std::string_view(line).substr(0, line.size() - 1));
  if (!record || record->place != place)
    fail("{} was changed or damaged while the job ran", store_->lines.path().string());
  --store_->count;
  store_->waiting_bytes -= extent.bytes;
  return std::move(line.erase(0, record->result.data() - line.data()));
}

void PendingResults::read(const File& side_file, const Visitor& visit) {
  for (LineReader lines(side_file); const std::optional<Line> line = lines.next();) {
    if (const std::optional<Record> record = read_record(line->text)) visit(*record);
  }
}

void PendingResults::refill(const std::function<void(const Visitor&)>& supply) {
  const fs::path partial = path_.string() + ".partial";
  Store store = open_store(partial);
  supply([&](const Record& record) { store.add(record); });
  if (!path_.empty()) {
    store.lines.sync();
    rename_file(partial, path_);
    store.lines = File(path_, O_RDWR);
  }
  store_ = std::move(store);
}

void PendingResults::compact() {
  refill([&](const Visitor& keep) {
    int64_t kept = 0;
    read(store_->lines, [&](const Record& record) {
      if (record.place < first_) return;
      keep(record);
      ++kept;
    });
    if (kept != count()) fail("{} was changed or damaged while the job ran", store_->lines.path().string());
  });
}

void PendingResults::sync(int64_t first) {
  first_ = first;
  if (!store_) return;
  const bool named = !path_.empty();
  const int64_t waste = store_->bytes - store_->waiting_bytes;
  if (store_->count == 0) {
    store_.reset();
    if (named) fs::remove(path_);
  } else if (waste > std::max(kLeastWasteBytes, store_->waiting_bytes) ||
             (named && !store_->lines.is_at(path_))) {
    compact();  // Which also brings back a file that someone has removed.
  } else if (std::exchange(unsynced_, false) && named) {
    store_->lines.sync();
  }
}

}  // namespace lockstep
