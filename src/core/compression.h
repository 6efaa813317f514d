#pragma once

#include "core/lines.h"

namespace lockstep {

// Such as ".csv" for "Reviews.CSV" and "reviews.csv.gz".
std::string format_extension(const std::filesystem::path& name);
bool is_compressed(const std::filesystem::path& name);  // By its name: .gz or .zst.

// The bytes of `raw`, unpacked if `name` says that they are compressed. The source throws an Error for data
// that is damaged, cut short, or not what its name says.
ByteSource unpacked(ByteSource raw, const std::filesystem::path& name);

}  // namespace lockstep
