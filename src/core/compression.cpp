#include "core/compression.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr size_t kBlockBytes = 256 << 10;
constexpr int kLargestZstdWindowLog = 31;  // What `zstd --long=31` writes.

std::string lower_extension(const std::filesystem::path& name) {
  std::string extension = name.extension();
  std::ranges::transform(extension, extension.begin(), [](unsigned char c) { return std::tolower(c); });
  return extension;
}

struct Unpacked {
  size_t read = 0;
  size_t written = 0;
  bool frame_ended = false;  // A file may hold several, as after `cat a.gz b.gz`.
  const char* error = nullptr;
};

class Gzip {
 public:
  static constexpr const char* kName = "gzip";

  Gzip() {
    if (inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  }
  Gzip(const Gzip&) = delete;
  ~Gzip() { inflateEnd(&stream_); }

  Unpacked unpack(std::string& from, size_t offset, std::string& to) {
    stream_.next_in = reinterpret_cast<Bytef*>(from.data() + offset);
    stream_.avail_in = from.size() - offset;
    stream_.next_out = reinterpret_cast<Bytef*>(to.data());
    stream_.avail_out = to.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
      return {.error = stream_.msg != nullptr ? stream_.msg : zError(status)};
    if (status == Z_STREAM_END) inflateReset(&stream_);
    return {from.size() - offset - stream_.avail_in, to.size() - stream_.avail_out, status == Z_STREAM_END};
  }

 private:
  z_stream stream_{};
};

class Zstd {
 public:
  static constexpr const char* kName = "zstd";

  Zstd() {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, kLargestZstdWindowLog);
  }

  Unpacked unpack(std::string& from, size_t offset, std::string& to) {
    ZSTD_inBuffer in{from.data(), from.size(), offset};
    ZSTD_outBuffer out{to.data(), to.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_isError(status) != 0) return {.error = ZSTD_getErrorName(status)};
    return {in.pos - offset, out.pos, status == 0};
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

template <class Codec>
class Unpacker {
 public:
  Unpacker(ByteSource raw, std::string name) : raw_(std::move(raw)), name_(std::move(name)) {}

  std::string operator()() {
    std::string block(kBlockBytes, '\0');
    for (;;) {
      const Unpacked done = codec_->unpack(packed_, offset_, block);
      if (done.error != nullptr)
        fail("{} is not valid {}, as its name says: {}", name_, Codec::kName, done.error);
      offset_ += done.read;
      if (done.read + done.written > 0) within_frame_ = !done.frame_ended;
      if (done.written > 0) return block.substr(0, done.written);
      if (offset_ < packed_.size()) continue;
      packed_ = raw_();
      offset_ = 0;
      if (packed_.empty() && within_frame_)
        fail("{} is cut short: its {} data does not end", name_, Codec::kName);
      if (packed_.empty()) return {};
    }
  }

 private:
  ByteSource raw_;
  std::string name_;
  std::shared_ptr<Codec> codec_ = std::make_shared<Codec>();  // Shared, since a std::function is copied.
  std::string packed_;
  size_t offset_ = 0;
  bool within_frame_ = true;  // Even an empty text takes one frame.
};

}  // namespace

bool is_compressed(const std::filesystem::path& name) {
  return lower_extension(name) == ".gz" || lower_extension(name) == ".zst";
}

std::string format_extension(const std::filesystem::path& name) {
  return lower_extension(is_compressed(name) ? name.stem() : name);
}

ByteSource unpacked(ByteSource raw, const std::filesystem::path& name) {
  if (lower_extension(name) == ".gz") return Unpacker<Gzip>(std::move(raw), name);
  if (lower_extension(name) == ".zst") return Unpacker<Zstd>(std::move(raw), name);
  return raw;
}

}  // namespace lockstep
