#include "job/shard.h"

#include "core/error.h"
#include "core/parse.h"

namespace lockstep {

Shard Shard::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const Shard shard{parse_number<int64_t>(text.substr(0, slash)).value_or(-1),
                    slash == text.npos ? 0 : parse_number<int64_t>(text.substr(slash + 1)).value_or(0)};
  if (shard.index < 0 || shard.index >= shard.count || shard.count > kMostCount)
    fail("expected I/N, with N up to {} and I from 0 to N - 1, found \"{}\"", kMostCount, excerpt(text));
  return shard;
}

std::string Shard::text() const { return fmt::format("{}/{}", index, count); }

}  // namespace lockstep
