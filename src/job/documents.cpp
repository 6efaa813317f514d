#include "job/documents.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/compression.h"
#include "core/error.h"
#include "job/job_input.h"
#include "protocol/json_values.h"
#include "protocol/request_outline.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// As Python reads a text file, so that a file scores the same wherever it was saved.
std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (i == 0 || text[i - 1] != '\r' || text[i] != '\n') plain += text[i] == '\r' ? '\n' : text[i];
  }
  return plain;
}

std::string whole_text(const ByteSource& bytes, const std::string& name) {
  std::string content;
  for (std::string block; !(block = bytes()).empty();) content += block;
  check_first_bytes(name, content);
  std::string text = with_plain_line_ends(without_bom(content, name));
  text::check_utf8(text, name);
  if (text.find('\0') != std::string::npos) fail("{} holds a zero byte; expected UTF-8 text", name);
  const std::string_view first_line = std::string_view(text).substr(0, text.find('\n'));
  if (is_json_object(first_line) && Json::parse(first_line).contains("text"))
    fail("{} would be one document, but its first line is JSON with a text. Name a file of JSON Lines .jsonl",
         name);
  return text;
}

}  // namespace

Documents::Documents(const std::string& name) : file_(open_input(name)) {
  ByteSource bytes = unpacked(bytes_of_stream(file_, cancelled_), name);
  if (name == "-" || is_json_lines(name)) {
    lines_.emplace(std::move(bytes), file_.path().string(), INT64_MAX);
  } else {
    whole_ = {.text = whole_text(bytes, name)};
  }
}

std::optional<Document> Documents::next() {
  if (!lines_) return std::exchange(whole_, std::nullopt);
  const std::optional<Line> line = lines_->next();
  if (!line) return std::nullopt;
  if (line->number == 1) check_first_bytes(file_.path(), line->text);
  Document document{line->number, outline_request(line->text).custom_id};
  try {
    const OrderedJson object = parse_ordered_json(line->text, "expected one JSON object a line");
    if (!object.is_object() || !object.contains("text"))
      fail("expected an object with the field text, found {}", describe(object));
    document.text = named("text", [&] { return text_of(object["text"]); });
  } catch (const Error& error) {
    document.error = error.what();
  }
  return document;
}

}  // namespace lockstep
