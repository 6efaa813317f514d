#include "checkpoint/formats/ini.h"

#include "fuzz.h"

void lockstep::fuzz::run(std::string_view input) {
  const Ini ini(input, "fuzz.ini");
  for (const Ini::Entry& entry : ini.entries()) {
    require(ini.has(entry.section, entry.key), "each entry can be looked up");
  }
  ini.integer("a", "integer", 0);
  ini.number("a", "number", 0);
  ini.boolean("a", "boolean", false);
}
