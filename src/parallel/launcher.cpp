#include "parallel/launcher.h"

#include <cstdlib>

#include "core/error.h"
#include "core/parse.h"

namespace lockstep {
namespace {

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

// 0 if it is not set.
int number_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? parse_number<int>(value).value_or(0) : 0;
}

// SLURM_NTASKS cannot tell: a batch script runs once, as task 0, however many tasks it has asked for. And of
// the tasks of `srun --pty`, only task 0 is given the user's commands.
bool is_one_of_several_slurm_tasks() {
  if (!is_set("SLURM_PROCID")) return false;
  return number_of("SLURM_PROCID") > 0 ||
         (number_of("SLURM_STEP_NUM_TASKS") > 1 && !is_set("SLURM_PTY_PORT"));
}

}  // namespace

bool started_by_launcher() {
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK");
}

void refuse_unconnected_copies() {
  if (is_set("OMPI_COMM_WORLD_SIZE")) return;  // `mpirun -n 1`, whatever started mpirun itself.
  if (number_of("PMI_SIZE") > 1) {
    fail(
        "PMI_SIZE is {}, but MPI finds only 1 rank, so each process would run the whole job. Start them with "
        "srun --mpi=pmix, or with the mpirun of the MPI that Lockstep was built with",
        number_of("PMI_SIZE"));
  }
  if (!is_set("PMI_SIZE") && is_one_of_several_slurm_tasks()) {
    fail(
        "this is task {} of several that Slurm started, but MPI does not connect them, so each would run the "
        "whole job. Start them with srun --mpi=pmix, if this MPI supports it, or with mpirun. If each task "
        "has a job of its own, unset SLURM_PROCID",
        number_of("SLURM_PROCID"));
  }
}

}  // namespace lockstep
