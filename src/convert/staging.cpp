#include "convert/staging.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "checkpoint/shards/shards.h"
#include "checkpoint/tokenizer_files.h"
#include "core/error.h"
#include "core/log.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void check(const std::error_code& error, std::string_view action, const fs::path& path) {
  if (error) fail("cannot {} {}: {}", action, path.string(), error.message());
}

// Removes what a conversion writes, the manifest first, and nothing else.
void remove_converted_files(const fs::path& folder, bool with_tokenizer) {
  std::vector<std::string> names = {std::string(kManifestName)};
  if (with_tokenizer) names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  if (with_tokenizer) names.emplace_back(kGenerationConfig);
  for (int rank = 0; rank < kMaxShardRanks; ++rank) names.push_back(shard_file_name(rank));
  for (const std::string& name : names) {
    std::error_code error;
    fs::remove(folder / name, error);
    check(error, "remove", folder / name);
    if (fs::path(name).has_parent_path())
      fs::remove((folder / name).parent_path(), error);  // If it is empty.
  }
}

File make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  check(error, "make the folder", folder);
  return {folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW};
}

}  // namespace

Staging::Staging(const fs::path& target)
    : folder_(target.string() + ".partial"), lock_(make_folder(folder_)) {
  // Some network file systems have no locks, which is no reason to refuse.
  if (flock(lock_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another conversion is writing to {}", target.string());
  }
  remove_converted_files(folder_, true);
}

Staging::~Staging() {
  try {
    remove_converted_files(folder_, true);
  } catch (const std::exception& error) {
    log::warn("{}", error.what());
  }
  std::error_code kept_if_not_empty;
  fs::remove(folder_, kept_if_not_empty);
}

void Staging::commit(const fs::path& target, const std::string& manifest) const {
  std::error_code error;
  fs::create_directory(target, error);
  check(error, "make the folder", target);
  // Tokenizer files are ours to remove only where an earlier conversion put them.
  const bool converted_before = fs::exists(target / kManifestName);
  remove_converted_files(target, converted_before);
  sync_folder(target);
  for (const std::string& name : names_in(folder_)) {
    fs::rename(folder_ / name, target / name, error);
    check(error, "replace", target / name);
  }
  sync_folder(target);
  replace_file(target / kManifestName, manifest);
}

}  // namespace lockstep
