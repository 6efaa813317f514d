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

struct Place {
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct Record {
  int64_t position = 0;
  bool failed = false;
  std::string_view result;
};

// `line` is without its newline. Nothing if it is torn or damaged.
std::optional<Record> read_record(std::string_view line) {
  if (line.size() <= kChecksumDigits) return std::nullopt;
  const std::string_view rest = line.substr(kChecksumDigits + 1);
  if (Checksum::of(rest) != line.substr(0, kChecksumDigits)) return std::nullopt;
  const size_t space = rest.find(' ');
  const std::optional<int64_t> position = parse_number<int64_t>(rest.substr(0, space));
  if (!position || space == rest.npos || rest.size() < space + 3) return std::nullopt;
  return Record{*position, rest[space + 1] == '1', rest.substr(space + 3)};
}

fs::path folder_of(const fs::path& path) { return path.empty() ? path : fs::absolute(path).parent_path(); }

}  // namespace

void KeptResults::add(int64_t position, bool failed) {
  if (position >= std::ssize(answered)) answered.resize(position + 1);
  answered[position] = true;
  ++results;
  errors += failed ? 1 : 0;
}

PendingResults::PendingResults(fs::path path, int64_t first) : path_(std::move(path)), first_(first) {}

PendingResults::Store PendingResults::open_store(const fs::path& path) const {
  return {path_.empty() ? File::temporary({}) : File(path, O_RDWR | O_CREAT | O_TRUNC),
          File::temporary(folder_of(path_)), first_};
}

void PendingResults::Store::add(int64_t position, std::string_view record) {
  const Place place{bytes, std::ssize(record)};
  lines.write_at(place.offset, record.data(), place.bytes);
  places.write_at((position - first) * sizeof(Place), &place, sizeof(Place));
  bytes += place.bytes;
  waiting_bytes += place.bytes;
  ++count;
}

void PendingResults::add(const ResultLine& line) {
  if (!store_) {
    store_ = open_store(path_);
    if (!path_.empty()) sync_folder(folder_of(path_));
  }
  std::string record =
      fmt::format("{:{}} {} {:d} {}", "", kChecksumDigits, line.position, line.failed, line.text);
  const std::string_view checked(record.begin() + kChecksumDigits + 1, record.end() - 1);
  record.replace(0, kChecksumDigits, Checksum::of(checked));
  store_->add(line.position, record);
  unsynced_ = true;
}

std::optional<std::string> PendingResults::take(int64_t position) {
  Place place;
  if (count() > 0)
    store_->places.read_up_to((position - store_->first) * sizeof(Place), &place, sizeof(Place));
  if (place.bytes == 0) return std::nullopt;
  std::string line(place.bytes, '\0');
  store_->lines.read_at(place.offset, line.data(), place.bytes);
  const std::optional<Record> record = read_record(std::string_view(line).substr(0, line.size() - 1));
  if (!record || record->position != position)
    fail("{} was changed or damaged while the job ran", store_->lines.path().string());
  --store_->count;
  store_->waiting_bytes -= place.bytes;
  return std::move(line.erase(0, record->result.data() - line.data()));
}

// The old file keeps its name until the new one is whole.
void PendingResults::rewrite(const File& old_lines, KeptResults* kept) {
  const fs::path partial = path_.string() + ".partial";
  Store store = open_store(partial);
  for (LineReader lines(old_lines); const std::optional<Line> line = lines.next();) {
    const std::optional<Record> record = read_record(line->text);
    if (!record || record->position < first_) continue;
    if (kept != nullptr) {
      if (record->position < std::ssize(kept->answered) && kept->answered[record->position]) continue;
      kept->add(record->position, record->failed);
    }
    store.add(record->position, line->text + '\n');
  }
  if (kept == nullptr && store.count != count())
    fail("{} was changed or damaged while the job ran", old_lines.path().string());
  if (!path_.empty()) {
    store.lines.sync();
    rename_file(partial, path_);
    store.lines = File(path_, O_RDWR);
  }
  store_ = std::move(store);
}

void PendingResults::recover(KeptResults& kept) {
  if (!path_.empty() && fs::exists(path_)) rewrite(File::open_for_reading(path_), &kept);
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
    rewrite(store_->lines, nullptr);  // Which also brings back a file that someone has removed.
  } else if (std::exchange(unsynced_, false) && named) {
    store_->lines.sync();
  }
}

}  // namespace lockstep
