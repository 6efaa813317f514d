#pragma once

#include "protocol/result_line.h"

namespace lockstep {

// Takes finished requests, in any order: from this rank's engine as they are, and from other replicas as
// lines.
class ResultSink {
 public:
  virtual ~ResultSink() = default;

  virtual void add(Label label, std::vector<Result> results) = 0;
  virtual void add(ResultLine line) = 0;
};

}  // namespace lockstep
