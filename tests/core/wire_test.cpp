#include "core/wire.h"

#include <gtest/gtest.h>

#include <optional>
#include <vector>

namespace lockstep {
namespace {

struct Inner {
  std::string text;
  std::vector<std::vector<int32_t>> lists;

  bool operator==(const Inner&) const = default;
};
LOCKSTEP_WIRE_FIELDS(Inner, text, lists)

struct Outer {
  int64_t number = 0;
  std::optional<Inner> present;
  std::optional<Inner> absent;
  std::vector<Inner> many;

  bool operator==(const Outer&) const = default;
};
LOCKSTEP_WIRE_FIELDS(Outer, number, present, absent, many)

Outer example() { return {-7, Inner{{"a\0b", 3}, {{1, 2}, {}, {3}}}, std::nullopt, {{}, {"c", {{4}}}}}; }

TEST(Wire, NestedMessagesArriveAsTheyWereSent) {
  EXPECT_EQ(wire::unpack<Outer>(wire::pack(example())), example());
}

TEST(Wire, AMessageThatIsCutShortIsAnError) {
  const std::string whole = wire::pack(example());
  for (size_t size = 0; size < whole.size(); ++size)
    EXPECT_THROW(wire::unpack<Outer>(whole.substr(0, size)), Error) << size;
}

}  // namespace
}  // namespace lockstep
