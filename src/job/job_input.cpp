#include "job/job_input.h"

#include <unistd.h>
#include <xxhash.h>

#include "core/compression.h"
#include "core/error.h"
#include "core/log.h"
#include "protocol/request_outline.h"

namespace lockstep {
namespace {

// In place of an id that cannot be read, where the position might be some other request's id.
constexpr const char* kNoId = "null";

uint64_t hash_on(uint64_t hash, std::string_view bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
}

}  // namespace

File open_input(const std::string& name) {
  check_input_name(name);
  return name == "-" ? File::standard_input() : File::open_for_reading(name);
}

JobInput::JobInput(File file, Options options)
    : file_(std::move(file)), options_(std::move(options)), plain_text_(is_plain_text(file_->path())) {
  if (file_->is_regular()) {
    start_ = ::lseek(file_->descriptor(), 0, SEEK_CUR);
    if (start_ < 0) fail_errno("examine", file_->path().string());
    if (!options_.temporary_folder.empty()) line_hashes_.emplace(options_.temporary_folder);
    survey();
  }
  lines_ = open_lines();
}

JobInput::JobInput(std::string json_lines) : text_(std::move(json_lines)) {
  survey();
  lines_ = open_lines();
}

LineReader JobInput::open_lines() {
  if (!file_) return {bytes_of_text(text_), "the prompt", kLongestRequestLine};
  ByteSource bytes = file_->is_regular() ? checked_bytes(*file_) : bytes_of_stream(*file_, cancelled_);
  return {unpacked(std::move(bytes), file_->path()), file_->path().string(), kLongestRequestLine,
          options_.line_ends};
}

void JobInput::rewind() {
  lines_ = open_lines();
  position_ = 0;
}

std::optional<int64_t> JobInput::request_count() const {
  return digest_ ? std::optional(options_.shard.share_of(digest_->requests)) : std::nullopt;
}

ByteSource JobInput::checked_bytes(const File& file) {
  return [this, next_block = bytes_of_file(file, start_), index = size_t{0}]() mutable {
    std::string block = next_block();
    const uint64_t hash = hash_on(0, block);
    if (index == block_hashes_.size()) block_hashes_.push_back(hash);
    if (hash != block_hashes_[index++]) {
      fail(
          "{} changed while the job ran. The results so far are for what it held at the start: put that back "
          "and use --resume, or use --overwrite to start again",
          file_->path().string());
    }
    return block;
  };
}

void JobInput::survey() {
  InputDigest digest;
  may_give_ids_ = false;
  for (LineReader lines = open_lines(); const std::optional<Line> line = lines.next(); ++digest.requests) {
    if (digest.requests == 0) check_format(*line);
    if (line_hashes_ && options_.shard.holds(digest.requests)) line_hashes_->add(*line);
    digest.text_hash = hash_on(digest.text_hash, line->too_long ? std::string_view() : line->text);
    digest.numbered_hash = hash_on(digest.numbered_hash + line->number, line->text);
    const RequestOutline outline = plain_text_ ? RequestOutline() : outline_request(line->text);
    may_give_ids_ = may_give_ids_ || !outline.custom_id.empty();
    digest.chats += outline.has_messages ? 1 : 0;
  }
  digest_ = digest;
  if (!may_give_ids_) return;
  LineReader lines = open_lines();
  for (int64_t position = 0; std::optional<Line> line = lines.next(); ++position) {
    const InputLine request = identify(std::move(*line), position);
    if (request.custom_id != kNoId) repeat_finder_.add(request.custom_id, request.line.number);
  }
  count_repeats();
}

void JobInput::check_format(const Line& first) const {
  if (file_) check_first_bytes(file_->path(), first.text);
  if (!plain_text_ || !options_.may_refuse_json_as_text) return;
  const RequestOutline outline = outline_request(first.text);
  const bool is_request = first.text.starts_with('{') && (outline.has_prompt || outline.has_messages);
  if (is_request || is_json_object(first.text)) {
    fail(
        "{} is named .txt, which means one plain prompt a line, but line {} is JSON. If these are requests, "
        "name the file .jsonl. If they are prompts, write each as {{\"prompt\": \"...\"}} in a .jsonl file",
        file_->path().string(), first.number);
  }
}

InputLine JobInput::identify(Line line, int64_t position) const {
  RequestOutline outline = plain_text_ ? RequestOutline() : outline_request(line.text);
  if (outline.custom_id.empty()) {
    const bool position_is_its_own =
        plain_text_ || !may_give_ids_ || (!outline.has_unreadable_id && is_json_object(line.text));
    outline.custom_id = position_is_its_own ? fmt::format("\"{}\"", position) : kNoId;
  }
  return {std::move(line), position, position / options_.shard.count, std::move(outline.custom_id),
          outline.enveloped()};
}

std::optional<InputLine> JobInput::next() {
  while (std::optional<Line> line = lines_->next()) {
    if (cancelled_) break;
    const int64_t position = position_++;
    if (!digest_ && position == 0) check_format(*line);
    if (!options_.shard.holds(position)) continue;
    InputLine request = identify(std::move(*line), position);
    if (!digest_ && request.custom_id != kNoId) repeat_finder_.add(request.custom_id, request.line.number);
    return request;
  }
  return std::nullopt;
}

void JobInput::count_repeats() {
  repeats_ = repeat_finder_.finish();
  if (repeats_.count == 0) return;
  log::warn("{} request(s) repeat an id, so tell their results apart by \"line\". The first: {}",
            repeats_.count, repeats_.first);
}

void JobInput::finish() {
  if (!digest_) return count_repeats();
  if (!file_) return;
  // An editor saves by putting a new file under the old name.
  std::optional<File> replacement;
  if (std::filesystem::is_regular_file(file_->path())) replacement = File::open_for_reading(file_->path());
  const ByteSource next_block = checked_bytes(replacement ? *replacement : *file_);
  while (!next_block().empty()) continue;
}

}  // namespace lockstep
