#pragma once

#include <string>

namespace lockstep::grammar {

// XGrammar is built to pass its messages here, and not to standard error. An error is thrown as a
// std::runtime_error. A warning says that a part of a grammar is ignored: this gives, and forgets, the latest
// one on this thread, or nothing.
std::string take_xgrammar_warning();

}  // namespace lockstep::grammar
