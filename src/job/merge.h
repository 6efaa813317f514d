#pragma once

#include "job/result_file.h"

namespace lockstep {

// Joins the outputs of a job's shards, given in any order, into the output that the whole job would have.
// That can be resumed like one. Throws an Error, before it writes anything, that names each part that is
// missing, unfinished or another job's. An `output` of "-" is standard output.
Tally merge_parts(const std::string& output, const std::vector<std::string>& parts, IfExists if_exists);

}  // namespace lockstep
