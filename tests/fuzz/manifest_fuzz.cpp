// The input is a manifest's content. It gets the right checksum, and sits beside the shards of a sample.

#include "checkpoint/checksum.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"
#include "core/file.h"
#include "read_tensors.h"

void lockstep::fuzz::run(std::string_view input) {
  static const std::filesystem::path folder = [] {
    const std::string name = shard_file_name(0);
    return write_file(name, read_file(LOCKSTEP_FIXTURES "/shards-v1-int4/" + name, 1 << 20)).parent_path();
  }();
  write_file(kManifestName,
             fmt::format(R"({{"format": "{}", "version": 1, "checksum": "{}", "content": {}}})", kShardFormat,
                         Checksum::of(JsonObject::parse(input, "fuzz.json").dump()), input));
  read_tensors(open_shards(folder).tensors);
}
