#pragma once

// What the environment says of how this process was started. Private to src/parallel.
namespace lockstep {

// Whether a launcher such as mpirun offers this process a way to reach other ranks.
bool started_by_launcher();

// For a process that knows of no other rank. Throws if it was started as one of several, each of which would
// then run the whole job.
void refuse_unconnected_copies();

}  // namespace lockstep
