#pragma once

#include "ops/references.h"

// The parts of the reference for `linear`, of which the one for experts is made too.
namespace lockstep::test {

// Rows differ in size, as they must for a wrong row's scale to show.
Values uneven_rows(Random& random, int64_t rows, int64_t cols, double bound, DType dtype);

// Shuffles the inputs among the weights' columns, and returns them as those columns meet them.
Values order_inputs(Random& random, const Values& in, bool scaled, Weights& weights);

// Adds in * weight^T to the first columns of `sum`, as one rank would that stores its product in `stored`.
void add_product(const Values& in, const Weights& weights, const Target& target, DType stored, Expected& sum,
                 bool may_round_to_fp8 = true);

// Applies the spec's bias and activation. `rounding` is that of the result, and perhaps of the product.
Expected finish_linear(const Expected& product, const Values& bias, const LinearSpec& spec, double rounding);

}  // namespace lockstep::test
