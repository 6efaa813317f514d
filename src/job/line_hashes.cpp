#include "job/line_hashes.h"

#include <xxhash.h>

#include <utility>

namespace lockstep {
namespace {

constexpr size_t kBufferBytes = 64 << 10;

std::string hash_of(const Line& line) {
  XXH64_canonical_t hash;
  XXH64_canonicalFromHash(&hash, XXH3_64bits_withSeed(line.text.data(), line.text.size(), line.number));
  return {std::begin(hash.digest), std::end(hash.digest)};
}

bool holds_at(const File& file, int64_t offset, const std::string& expected) {
  std::string found(expected.size(), '\0');
  found.resize(file.read_up_to(offset, found.data(), std::ssize(found)));
  return found == expected;
}

}  // namespace

std::optional<LineHashes> LineHashes::open(const std::filesystem::path& path, const std::string& input) {
  if (!std::filesystem::exists(path)) return std::nullopt;
  File file = File::open_for_reading(path);
  if (!holds_at(file, 0, input + '\n')) return std::nullopt;
  return LineHashes(std::move(file), std::ssize(input) + 1);
}

void LineHashes::add(const Line& line) { add_hash(hash_of(line)); }

void LineHashes::add_from(const LineHashes& other, int64_t place) {
  std::string hash(sizeof(XXH64_canonical_t), '\0');
  other.file_.read_at(other.start_ + place * std::ssize(hash), hash.data(), std::ssize(hash));
  add_hash(hash);
}

void LineHashes::add_hash(const std::string& hash) {
  unwritten_ += hash;
  if (unwritten_.size() >= kBufferBytes) file_.write(std::exchange(unwritten_, {}));
}

void LineHashes::save(const std::filesystem::path& path, const std::string& input) const {
  const std::filesystem::path partial = path.string() + ".partial";
  const File saved = File::create(partial);
  saved.write(input + '\n');
  const ByteSource next_block = bytes_of_file(file_);
  for (std::string block; !(block = next_block()).empty();) saved.write(block);
  saved.write(unwritten_);
  saved.sync();
  rename_file(partial, path);
}

bool LineHashes::matches(int64_t place, const Line& line) const {
  const std::string hash = hash_of(line);
  return holds_at(file_, start_ + place * std::ssize(hash), hash);
}

}  // namespace lockstep
