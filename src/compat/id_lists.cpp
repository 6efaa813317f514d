#include "compat/id_lists.h"

#include <algorithm>

#include "core/error.h"
#include "core/lines.h"
#include "core/parse.h"

namespace lockstep {
namespace {

constexpr int32_t kFiller = -1;

struct Row {
  int64_t line = 0;
  Tokens values;
};

std::optional<int32_t> parse_cell(std::string_view cell) {
  if (cell.ends_with(".0")) cell.remove_suffix(2);  // As pandas writes columns that have gaps.
  return parse_number<int32_t>(cell);
}

// One separator serves the whole file, so that "1,234;5" is refused and not read as three ids.
char separator_of(std::string_view content) {
  for (const char separator : {';', ','}) {
    if (content.find(separator) != std::string_view::npos) return separator;
  }
  return '\t';
}

// Blank rows, and blank cells at the end of a row, are left out.
std::vector<Row> parse_rows(std::string_view content, const std::string& name) {
  const char separator = separator_of(content);
  std::vector<Row> rows;
  for (LineReader lines = lines_of(content, name); const std::optional<Line> line = lines.next();) {
    if (line->number == 1 && line->text.starts_with("sep=")) continue;  // Excel's own hint.
    Row row{.line = line->number};
    std::string_view rest = line->text;
    for (size_t column = 1; !rest.empty(); ++column) {
      const size_t end = std::min(rest.find(separator), rest.size());
      const std::string_view cell = trim(unquote(trim(rest.substr(0, end))));
      rest.remove_prefix(std::min(end + 1, rest.size()));
      if (cell.empty()) continue;
      const std::optional<int32_t> value = parse_cell(cell);
      if (!value) {
        fail(
            "{} line {}, column {}: expected a token id, found '{}'. The file holds only ids with commas "
            "between them, and no header",
            name, row.line, column, excerpt(cell));
      }
      row.values.push_back(*value);
      if (row.values.size() != column) {
        fail("{} line {}, column {}: expected a token id, found an empty cell", name, row.line,
             row.values.size());
      }
    }
    if (!row.values.empty()) rows.push_back(std::move(row));
  }
  return rows;
}

void check_ids(const Row& row, const std::string& name, int64_t vocab) {
  for (size_t i = 0; i < row.values.size(); ++i) {
    if (row.values[i] < 0 || row.values[i] >= vocab) {
      fail("{} line {}, column {}: expected a token id from 0 to {}, found {}", name, row.line, i + 1,
           vocab - 1, row.values[i]);
    }
  }
}

std::vector<Tokens> one_per_line(std::vector<Row> rows, const std::string& name, int64_t vocab) {
  std::vector<Tokens> lists;
  for (Row& row : rows) {
    check_ids(row, name, vocab);
    lists.push_back(std::move(row.values));
  }
  return lists;
}

// Whatever could be meant as offsets is held to their rules, so that a mistake is not read as a plain list.
bool has_offsets(const std::vector<Row>& rows) {
  if (rows.size() != 2) return false;
  const Tokens& ids = rows[0].values;
  const Tokens& offsets = rows[1].values;
  return offsets.front() <= std::ssize(ids) || offsets.back() < 0 ||
         (offsets.size() == ids.size() && ids.size() > 1);
}

std::vector<Tokens> cut_at_offsets(const Row& ids, const Row& offsets, const std::string& name) {
  const auto refuse = [&](const std::string& problem) {
    fail(
        "{} line {}: {}. In a file of two lines, the second holds where each phrase of the first ends, then "
        "-1 as "
        "filler. For a plain list of two phrases, repeat one on a third line",
        name, offsets.line, problem);
  };
  Tokens ends = offsets.values;
  while (!ends.empty() && ends.back() == kFiller) ends.pop_back();
  std::vector<Tokens> phrases;
  int64_t begin = 0;
  for (const int32_t end : ends) {
    if (end <= begin || end > std::ssize(ids.values)) {
      refuse(fmt::format("expected an offset above {} and at most {} in column {}, found {}", begin,
                         ids.values.size(), phrases.size() + 1, end));
    }
    phrases.emplace_back(ids.values.begin() + begin, ids.values.begin() + end);
    begin = end;
  }
  // FasterTransformer's Python helper pads the ids with zeros.
  if (std::any_of(ids.values.begin() + begin, ids.values.end(), [](int32_t id) { return id != 0; })) {
    refuse(fmt::format("the offsets cover {} of the {} ids", begin, ids.values.size()));
  }
  return phrases;
}

}  // namespace

std::vector<Tokens> parse_prompts(std::string_view content, const std::string& name, int64_t vocab) {
  std::vector<Tokens> prompts = one_per_line(parse_rows(content, name), name, vocab);
  if (prompts.empty())
    fail("{} is empty; expected one prompt a line, as token ids with commas between", name);
  return prompts;
}

std::vector<Tokens> parse_phrases(std::string_view content, const std::string& name, int64_t vocab) {
  std::vector<Row> rows = parse_rows(content, name);
  if (!has_offsets(rows)) return one_per_line(std::move(rows), name, vocab);
  check_ids(rows[0], name, vocab);
  return cut_at_offsets(rows[0], rows[1], name);
}

}  // namespace lockstep
