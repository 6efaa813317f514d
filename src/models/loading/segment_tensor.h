#pragma once

#include "models/weights.h"

namespace lockstep {

// The segment's source in the form that the Builder chose: as it is stored, or rounded to int8 or int4.
// `sources` must outlive it.
TensorPtr tensor_for(const Segment& segment, const TensorMap& sources);

}  // namespace lockstep
