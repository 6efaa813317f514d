#include "core/lines.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/error.h"

namespace lockstep {

ByteSource bytes_of_file(const File& file, int64_t offset, int64_t block_bytes) {
  return [&file, offset, block_bytes]() mutable {
    std::string block(block_bytes, '\0');
    block.resize(file.read_up_to(offset, block.data(), std::ssize(block)));
    offset += std::ssize(block);
    return block;
  };
}

ByteSource bytes_of_stream(const File& file, const std::atomic<bool>& cancelled) {
  return [&file, &cancelled]() -> std::string {
    constexpr int kCancelCheckMilliseconds = 100;
    std::string block(64 << 10, '\0');
    while (!cancelled) {
      pollfd waiting{file.descriptor(), POLLIN, 0};
      if (::poll(&waiting, 1, kCancelCheckMilliseconds) == 0) continue;
      const ssize_t count = ::read(file.descriptor(), block.data(), block.size());
      if (count >= 0) return block.substr(0, count);
      if (errno != EINTR && errno != EAGAIN) fail_errno("read", file.path().string());
    }
    return {};
  };
}

ByteSource bytes_of_text(std::string text) {
  return [text = std::move(text)]() mutable { return std::exchange(text, {}); };
}

LineReader::LineReader(ByteSource source, std::string name, int64_t longest_line, LineEnds ends)
    : source_(std::move(source)), name_(std::move(name)), longest_line_(longest_line), ends_(ends) {}

LineReader::LineReader(const File& file) : LineReader(bytes_of_file(file), file.path().string(), INT64_MAX) {}

bool LineReader::read_more() {
  const std::string more = source_ ? source_() : "";
  if (more.empty()) source_ = nullptr;
  buffer_ += more;
  return !more.empty();
}

bool LineReader::refill() {
  consumed_ += std::ssize(buffer_);
  position_ = 0;
  buffer_.clear();
  return read_more();
}

// Old Mac programs end lines with CR alone. Where there are LFs, a CR is a character of someone's text.
void LineReader::find_line_ends() {
  for (size_t searched = 0; buffer_.find('\n', searched) == std::string::npos;) {
    searched = buffer_.size();
    if (std::ssize(buffer_) <= longest_line_ && read_more()) continue;
    if (buffer_.find('\r') != std::string::npos) ends_ = LineEnds::EveryReturn;
    return;
  }
}

std::optional<Line> LineReader::next_raw() {
  if (number_ == 0) find_line_ends();
  const char other_end = ends_ == LineEnds::EveryReturn ? '\r' : '\n';
  Line line{.number = ++number_, .terminated = false};
  while (!line.terminated && (position_ < buffer_.size() || refill())) {
    if (std::exchange(after_return_, false) && buffer_[position_] == '\n') ++position_;
    const auto begin = buffer_.begin() + position_;
    const auto end = std::find_if(begin, buffer_.end(), [&](char c) { return c == '\n' || c == other_end; });
    const int64_t room = longest_line_ - std::ssize(line.text);
    line.too_long = line.too_long || end - begin > room;
    line.text.append(begin, begin + std::min(end - begin, room));
    line.terminated = end != buffer_.end();
    after_return_ = line.terminated && *end == '\r';
    position_ = end - buffer_.begin() + (line.terminated ? 1 : 0);
  }
  if (!line.terminated && line.text.empty()) return std::nullopt;
  line.text.erase(line.text.find_last_not_of('\r') + 1);
  return line;
}

std::optional<Line> LineReader::next() {
  while (std::optional<Line> line = next_raw()) {
    // Files joined by `cat` have a mark at the start of each part.
    if (line->number == 1 || line->text.starts_with('\xef')) {
      line->text.erase(0, line->text.size() - without_bom(line->text, name_).size());
    }
    if (line->too_long || line->text.find_first_not_of(" \t\r") != std::string::npos) return line;
  }
  return std::nullopt;
}

LineReader lines_of(std::string_view content, const std::string& name) {
  if (without_bom(content, name).find('\0') != content.npos)
    fail("{} holds a zero byte; expected UTF-8 text", name);
  return {bytes_of_text(std::string(content)), name, INT64_MAX, LineEnds::EveryReturn};
}

std::string_view trim(std::string_view text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

std::string_view unquote(std::string_view text) {
  const bool quoted = text.size() >= 2 && text.front() == '"' && text.back() == '"';
  return quoted ? text.substr(1, text.size() - 2) : text;
}

}  // namespace lockstep
