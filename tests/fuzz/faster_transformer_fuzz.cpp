// The input is the config.ini of a folder of real weight files.

#include "checkpoint/layouts/faster_transformer.h"

#include "checkpoint/folder.h"
#include "core/file.h"
#include "fuzz.h"

void lockstep::fuzz::run(std::string_view input) {
  static const std::filesystem::path folder = [] {
    const std::filesystem::path sample = LOCKSTEP_FIXTURES "/gptj-ft/2-gpu";
    std::filesystem::path copy;
    for (const std::string& name : names_in(sample))
      copy = write_file(name, read_file(sample / name, 1 << 20));
    return copy.parent_path();
  }();
  write_file("config.ini", input);
  for (const auto& [name, tensor] : open_faster_transformer(folder, std::nullopt).tensors) {
    tensor->read_floats({{tensor->rows() - 1, tensor->rows()}, {tensor->cols() - 1, tensor->cols()}});
  }
}
