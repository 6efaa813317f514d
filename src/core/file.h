#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep {

// An open file. Every failure throws an Error that names it.
class File {
 public:
  File(std::filesystem::path path, int open_flags);
  static File open_for_reading(const std::filesystem::path& path);
  static File create(const std::filesystem::path& path);  // Empties the file if it exists.
  static File standard_input();
  static File standard_output();
  // Has no name, so it goes away with the process. An empty `folder` is the system's for temporary files.
  static File temporary(const std::filesystem::path& folder);
  static File in_memory();

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;
  bool is_at(const std::filesystem::path& path) const;  // Whether that path leads to this file now.
  bool is_regular() const;                              // Not a pipe, terminal or device.

  void read_at(int64_t offset, void* data, int64_t bytes) const;  // All of the bytes, or an error.
  // Fewer only at the file's end. Returns how many.
  int64_t read_up_to(int64_t offset, void* data, int64_t bytes) const;
  void write_at(int64_t offset, const void* data, int64_t bytes) const;
  void write(std::string_view bytes) const;  // Waits for room in a pipe, even a non-blocking one.
  void truncate(int64_t bytes) const;
  void sync() const;

 private:
  File(int descriptor, std::string_view name);  // Takes it over. A negative one is a failure, in errno.

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// Refuses a file of more than `max_bytes`.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes);

// The same, less any byte order mark. Refuses a pipe or a folder, whose size says nothing.
std::string read_text_file(const std::filesystem::path& path, int64_t max_bytes);

// After a crash the path holds either its old content or all of the new.
void replace_file(const std::filesystem::path& path, std::string_view content);

// Replaces any file at `to`, and syncs the folder.
void rename_file(const std::filesystem::path& from, const std::filesystem::path& to);

void sync_folder(const std::filesystem::path& folder);

// Such as /dev/stdout. It leads to a file that the caller has open, whatever that file's own name.
bool names_a_descriptor(const std::filesystem::path& path);

// Drops a UTF-8 byte order mark. Throws if the mark is UTF-16's, naming `what` and the way to save it.
std::string_view without_bom(std::string_view text, std::string_view what);

// The folder of the running program.
std::filesystem::path program_folder();

}  // namespace lockstep
