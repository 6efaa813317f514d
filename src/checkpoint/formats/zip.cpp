#include "checkpoint/formats/zip.h"

#include <zip.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "core/error.h"

namespace lockstep {
namespace {

// Lets libzip read from Bytes.
class Archive {
 public:
  Archive(BytesPtr file, std::string origin)
      : file_(std::move(file)), size_(file_->size()), origin_(std::move(origin)) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(serve, this, &error_);
    if (source != nullptr) zip_.reset(zip_open_from_source(source, ZIP_RDONLY, &error_));
    if (zip_) return;
    zip_source_free(source);
    const std::string reason = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    fail("{} is cut short, damaged or not a ZIP archive: {}", origin_, failure_.empty() ? reason : failure_);
  }
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;

  zip_t* get() const { return zip_.get(); }

  [[noreturn]] void fail_on(const std::string& member, const char* reason) const {
    if (!failure_.empty()) throw Error(failure_);
    fail("{} is damaged: member {}: {}", origin_, excerpt(member), reason);
  }

 private:
  static zip_int64_t serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& archive = *static_cast<Archive*>(self);
    try {
      return archive.answer(data, length, command);
    } catch (const std::exception& error) {  // An exception must not unwind through libzip, which is C.
      archive.failure_ = error.what();
      zip_error_set(&archive.error_, ZIP_ER_READ, EIO);
      return -1;
    }
  }

  zip_int64_t answer(void* data, zip_uint64_t length, zip_source_cmd_t command) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_OPEN: return position_ = 0;
      case ZIP_SOURCE_TELL: return position_;
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&error_, data, length);
      case ZIP_SOURCE_READ: {
        const auto count = static_cast<int64_t>(std::min<zip_uint64_t>(length, size_ - position_));
        file_->read(position_, data, count);
        position_ += count;
        return count;
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t position = zip_source_seek_compute_offset(position_, size_, data, length, &error_);
        if (position < 0) return -1;
        position_ = position;
        return 0;
      }
      case ZIP_SOURCE_STAT: {
        auto* stat = static_cast<zip_stat_t*>(data);
        zip_stat_init(stat);
        stat->size = size_;
        stat->valid = ZIP_STAT_SIZE;
        return sizeof *stat;
      }
      default: return 0;
    }
  }

  BytesPtr file_;
  int64_t size_;
  std::string origin_;
  int64_t position_ = 0;
  zip_error_t error_{};
  std::string failure_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_{nullptr, zip_discard};
};

class Member final : public Bytes {
 public:
  Member(std::shared_ptr<Archive> archive, const zip_stat_t& stat, bool verify)
      : archive_(std::move(archive)),
        name_(stat.name),
        index_(stat.index),
        size_(static_cast<int64_t>(stat.size)),
        verify_(verify) {}

  int64_t size() const override { return size_; }

  void read(int64_t offset, void* data, int64_t bytes) const override {
    if (!file_) open();
    if (zip_fseek(file_.get(), offset, SEEK_SET) != 0 || zip_fread(file_.get(), data, bytes) != bytes) {
      archive_->fail_on(name_, "it is shorter than its header says, or its CRC is wrong");
    }
  }

 private:
  using Handle = std::unique_ptr<zip_file_t, int (*)(zip_file_t*)>;

  void open() const {
    Handle file(zip_fopen_index(archive_->get(), index_, 0), zip_fclose);
    if (!file) archive_->fail_on(name_, zip_strerror(archive_->get()));
    if (verify_) {
      // libzip compares the CRC when a read from the start reaches the end.
      std::vector<std::byte> block(std::min<int64_t>(size_ + 1, 256 << 10));
      zip_int64_t count = 1;
      while (count > 0) count = zip_fread(file.get(), block.data(), block.size());
      if (count < 0) archive_->fail_on(name_, zip_file_strerror(file.get()));
    }
    file_ = std::move(file);
  }

  std::shared_ptr<Archive> archive_;
  std::string name_;
  zip_uint64_t index_;
  int64_t size_;
  bool verify_;
  mutable Handle file_{nullptr, zip_fclose};
};

}  // namespace

std::vector<ZipMember> read_zip(const BytesPtr& file, const std::string& origin) {
  if (file->size() == 0) fail("{} is empty", origin);
  const auto archive = std::make_shared<Archive>(file, origin);
  const auto file_size = static_cast<zip_uint64_t>(file->size());
  std::vector<ZipMember> members;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive->get(), 0); ++index) {
    zip_stat_t stat;
    if (zip_stat_index(archive->get(), index, 0, &stat) != 0) {
      archive->fail_on(std::to_string(index), zip_strerror(archive->get()));
    }
    if (stat.comp_method != ZIP_CM_STORE || stat.encryption_method != ZIP_EM_NONE) {
      fail(
          "{}: member {} is compressed or encrypted; expected it stored as it is, as torch.save and "
          "numpy.savez do",
          origin, excerpt(stat.name));
    }
    if (stat.size != stat.comp_size || stat.size > file_size)
      archive->fail_on(stat.name, "its size is impossible");
    members.push_back({stat.name, std::make_shared<Member>(archive, stat, true),
                       std::make_shared<Member>(archive, stat, false)});
  }
  return members;
}

}  // namespace lockstep
