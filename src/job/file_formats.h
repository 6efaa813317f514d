#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// What the names of a job's files promise. These look past a .gz or .zst.
bool is_plain_text(const std::string& input_name);
bool is_json_lines(const std::string& input_name);

// Throws a UsageError for the name of a table, or of an archive that is not read.
void check_input_name(const std::string& name);
// Throws an Error if a file that should be text begins as a table or an archive does.
void check_first_bytes(const std::string& name, std::string_view bytes);
// Throws a UsageError for a name that promises anything but JSON Lines.
void check_output_name(const std::string& name);

}  // namespace lockstep
