#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

// Every `count`th request of an input, from number `index`.
struct Shard {
  static constexpr int64_t kMostCount = 4096;
  static constexpr const char* kFlag = "--shard";

  int64_t index = 0;
  int64_t count = 1;

  static Shard parse(std::string_view text);  // Such as "3/8". Throws an Error for anything else.
  std::string text() const;
  bool holds(int64_t position) const { return position % count == index; }
  int64_t share_of(int64_t requests) const { return (requests + count - 1 - index) / count; }
};

}  // namespace lockstep
