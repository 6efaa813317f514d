#include "core/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>

#include "core/error.h"

namespace lockstep::log {
namespace {

int this_rank = 0;

Level threshold() {
  static const Level level = [] {
    const char* value = std::getenv("LOCKSTEP_LOG");
    const std::string_view name = value ? value : "";
    if (name == "debug") return Level::Debug;
    if (name == "warn") return Level::Warn;
    return name == "error" ? Level::Error : Level::Info;
  }();
  return level;
}

spdlog::logger& logger() {
  // Never destroyed: the watchdog's thread may speak while the process exits.
  static auto* const instance = [] {
    auto* made = new spdlog::logger("lockstep", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%n: %v");
    return made;
  }();
  return *instance;
}

}  // namespace

void set_rank(int rank) { this_rank = rank; }

bool debugging() { return threshold() == Level::Debug; }

void write(Level level, std::string_view message) {
  if (level < threshold() || (this_rank != 0 && level != Level::Error && !debugging())) return;
  std::string line = debugging() ? fmt::format("[rank {}] ", this_rank) : "";
  if (level == Level::Warn) line += "warning: ";
  if (level == Level::Error) line += "error: ";
  // Names of files and models reach messages as they are. A message may have several lines of its own.
  for (size_t end = 0; (end = message.find('\n')) != message.npos; message.remove_prefix(end + 1)) {
    line += printable(message.substr(0, end)) + '\n';
  }
  logger().log(spdlog::level::info, spdlog::string_view_t(line.append(printable(message))));
}

}  // namespace lockstep::log
