#include "core/file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "core/error.h"
#include "core/units.h"

namespace lockstep {

File::File(std::filesystem::path path, int open_flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), open_flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_errno("open", path_.string());
}

File File::open_for_reading(const std::filesystem::path& path) {
  File file(path, O_RDONLY);
  if (std::filesystem::is_directory(path)) fail("{} is a folder; expected a file", path.string());
  return file;
}

File File::create(const std::filesystem::path& path) { return {path, O_WRONLY | O_CREAT | O_TRUNC}; }

File::File(int descriptor, std::string_view name) : descriptor_(descriptor) {
  if (descriptor_ < 0) fail_errno("open", name);
  path_ = name;
}

File File::standard_input() { return {::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "standard input"}; }

File File::standard_output() { return {::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "standard output"}; }

File File::temporary(const std::filesystem::path& folder) {
  const std::filesystem::path place = folder.empty() ? std::filesystem::temp_directory_path() : folder;
  const std::string description = "a temporary file in " + place.string();
  std::string name = place / ".lockstep-XXXXXX";
  File file(::mkostemp(name.data(), O_CLOEXEC), description);
  if (::unlink(name.c_str()) != 0) fail_errno("remove", name);
  return file;
}

File File::in_memory() { return {::memfd_create("lockstep", MFD_CLOEXEC), "a file in memory"}; }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_errno("examine", path_.string());
  return status.st_size;
}

bool File::is_at(const std::filesystem::path& path) const {
  struct stat mine{};
  struct stat other{};
  if (::fstat(descriptor_, &mine) != 0) fail_errno("examine", path_.string());
  return ::stat(path.c_str(), &other) == 0 && mine.st_dev == other.st_dev && mine.st_ino == other.st_ino;
}

bool File::is_regular() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_errno("examine", path_.string());
  return S_ISREG(status.st_mode);
}

void File::read_at(int64_t offset, void* data, int64_t bytes) const {
  if (read_up_to(offset, data, bytes) < bytes) {
    fail("{} is cut short: expected at least {} bytes, found {}", path_.string(), offset + bytes, size());
  }
}

int64_t File::read_up_to(int64_t offset, void* data, int64_t bytes) const {
  int64_t done = 0;
  while (done < bytes) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_errno("read", path_.string());
    if (count > 0) done += count;
  }
  return done;
}

void File::write_at(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_errno("write", path_.string());
    if (count > 0) done += count;
  }
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd room{descriptor_, POLLOUT, 0};
      ::poll(&room, 1, -1);  // If it fails, the next write says why.
    } else if (errno != EINTR) {
      fail_errno("write", path_.string());
    }
  }
}

void File::truncate(int64_t bytes) const {
  if (::ftruncate(descriptor_, bytes) != 0) fail_errno("resize", path_.string());
}

void File::sync() const {
  // EINVAL: a pipe or terminal, which has nothing to sync.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_errno("sync", path_.string());
}

std::string read_file(const std::filesystem::path& path, int64_t max_bytes) {
  const File file = File::open_for_reading(path);
  const int64_t size = file.size();
  if (size > max_bytes) {
    fail("{} has {}; the limit for such a file is {}", path.string(), format_bytes(size),
         format_bytes(max_bytes));
  }
  std::string content(size, '\0');
  file.read_at(0, content.data(), size);
  return content;
}

std::string read_text_file(const std::filesystem::path& path, int64_t max_bytes) {
  if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path))
    fail("{} is a pipe, device or folder; expected an ordinary file", path.string());
  return std::string(without_bom(read_file(path, max_bytes), path.string()));
}

void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path partial = path.string() + ".partial";
  const File file = File::create(partial);
  file.write(content);
  file.sync();
  rename_file(partial, path);
}

void rename_file(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_errno("replace", to.string());
  sync_folder(std::filesystem::absolute(to).parent_path());
}

void sync_folder(const std::filesystem::path& folder) { File(folder, O_RDONLY | O_DIRECTORY).sync(); }

bool names_a_descriptor(const std::filesystem::path& path) {
  const std::string name = path.string();
  return name.starts_with("/dev/std") || name.starts_with("/dev/fd/") || name.starts_with("/proc/self/fd/");
}

std::string_view without_bom(std::string_view text, std::string_view what) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail("{} is saved as UTF-16; expected UTF-8. Save it again as UTF-8", what);
  }
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

std::filesystem::path program_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

}  // namespace lockstep
