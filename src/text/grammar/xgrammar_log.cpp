#include "text/grammar/xgrammar_log.h"

#include <support/logging.h>

#include <utility>

namespace {

thread_local std::string latest_warning;

}  // namespace

void xgrammar::LogFatalImpl(const std::string& /*file*/, int /*lineno*/, const std::string& message) {
  throw std::runtime_error(message);
}

void xgrammar::LogMessageImpl(const std::string& /*file*/, int /*lineno*/, int level,
                              const std::string& message) {
  if (level == XGRAMMAR_LOG_LEVEL_WARNING) latest_warning = message;
}

std::string lockstep::grammar::take_xgrammar_warning() { return std::exchange(latest_warning, {}); }
