#include "checkpoint/folder.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "checkpoint/checksum.h"
#include "core/error.h"
#include "core/file.h"
#include "core/units.h"

namespace lockstep {

namespace fs = std::filesystem;

namespace {

// The files of <cache>/<repository>/snapshots/<commit> are links into the repository's blobs or the cache's.
// `list` may be such a file, or a link to one.
bool is_blob_of_cache(const fs::path& file, const fs::path& list) {
  const fs::path folder = fs::canonical(fs::absolute(list).parent_path());
  if (folder.parent_path().filename() != "snapshots")
    return fs::is_symlink(list) && is_blob_of_cache(file, folder / fs::read_symlink(list));
  const fs::path repository = folder.parent_path().parent_path();
  return std::ranges::any_of(std::array{repository, repository.parent_path()}, [&](const fs::path& owner) {
    return file.string().starts_with(fs::weakly_canonical(owner / "blobs").string() + "/");
  });
}

}  // namespace

void require_file(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) fail("{} is missing", path.string());
  if (error) fail("cannot open {}: {}", path.string(), error.message());
  if (!fs::is_regular_file(status)) fail("{} is not a regular file", path.string());
}

fs::path listed_file(const fs::path& list, const std::string& name) {
  if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    fail("{} lists the file \"{}\"; expected a plain name within its folder", list.string(), excerpt(name));
  }
  fs::path path = list.parent_path() / name;
  require_file(path);
  const fs::path file = fs::canonical(path);
  const fs::path folder = fs::canonical(fs::absolute(list).parent_path());
  if (file.parent_path() != folder && file.parent_path() != fs::canonical(list).parent_path() &&
      !is_blob_of_cache(file, list)) {
    fail("{} lists {}, which is a link to a file outside its folder", list.string(), excerpt(name));
  }
  return path;
}

void refuse_gguf(const std::filesystem::path& path) {
  if (path.extension() == ".gguf")
    fail("{} is in GGUF, which Lockstep does not read. {}", printable(path.string()), kOtherFormatAdvice);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : entries) names.push_back(entry.path().filename().string());
  std::sort(names.begin(), names.end());
  return names;
}

std::optional<int> ranks_in_name(std::string_view name) {
  int ranks = 0;
  const char* end = std::from_chars(name.data(), name.data() + name.size(), ranks).ptr;
  return ranks > 0 && name.substr(end - name.data()) == "-gpu" ? std::optional(ranks) : std::nullopt;
}

std::string fingerprint_files(const std::vector<fs::path>& files, Coverage coverage) {
  constexpr int64_t kSampleBytes = 64'000;
  constexpr int64_t kSamples = 2000;
  int64_t total = 0;
  for (const fs::path& path : files) total += File::open_for_reading(path).size();
  const int64_t spacing = std::max(kSampleBytes, coverage == Coverage::Samples ? total / kSamples : 0);

  Checksum checksum;
  std::vector<std::byte> sample(kSampleBytes);
  for (const fs::path& path : files) {
    const File file = File::open_for_reading(path);
    const int64_t size = file.size();
    checksum.add(&size, sizeof size);
    for (int64_t offset = 0; offset < size; offset += spacing) {
      const int64_t bytes = std::min(kSampleBytes, size - offset);
      file.read_at(offset, sample.data(), bytes);
      checksum.add(sample.data(), bytes);
    }
  }
  return checksum.text();
}

}  // namespace lockstep
