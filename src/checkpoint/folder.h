#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// Throws unless the path leads to a regular file. Opening anything else, such as a pipe, could wait for ever.
void require_file(const std::filesystem::path& path);

// The end of each refusal of a quantization format.
inline constexpr const char* kOtherFormatAdvice =
    "Take this model's AWQ, GPTQ, compressed-tensors or FP8 release, or its unquantized one with --quantize";

// Throws if the name is that of a GGUF file.
void refuse_gguf(const std::filesystem::path& path);

// The file that `list` (an index or a manifest) calls `name`. It must be a plain name in the list's folder.
// A link may lead only where the list's own link does, or to the blobs of its Hugging Face cache.
std::filesystem::path listed_file(const std::filesystem::path& list, const std::string& name);

// The names in a folder, sorted.
std::vector<std::string> names_in(const std::filesystem::path& folder);

// The N of a folder named N-gpu.
std::optional<int> ranks_in_name(std::string_view name);

// Version 1 of the resume state holds a hash of samples: 128 MB in all, evenly spaced.
enum class Coverage { Whole, Samples };

// A hash of the files' sizes and contents.
std::string fingerprint_files(const std::vector<std::filesystem::path>& files, Coverage coverage);

}  // namespace lockstep
