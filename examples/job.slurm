#!/bin/bash
# A job that survives preemption and its time limit. docs/clusters.md explains it.
#   sbatch job.slurm MODEL REQUESTS RESULTS [FLAGS...]
#   sbatch --array=0-3 job.slurm MODEL REQUESTS RESULTS [FLAGS...]    writes RESULTS.part-0 and so on
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -u
model=${1:?give MODEL REQUESTS RESULTS} requests=${2:?give REQUESTS RESULTS} results=${3:?give RESULTS}
shift 3

# Unless the flags name a layout, each node holds one replica.
layout=(--dp "$SLURM_JOB_NUM_NODES")
for flag in "$@"; do
  case $flag in --[tpd]p | --[tpd]p=* | -[tpd]p | --*[-_]parallel[-_]size*) layout=() ;; esac
done

shard=()
if [[ -v SLURM_ARRAY_TASK_ID ]]; then
  # To submit only some of the parts again, set SHARDS to the number of all.
  shard=(--shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}")
  results+=.part-$SLURM_ARRAY_TASK_ID
fi

# --resume starts the job the first time, and finishes it every time after. It runs in the background, since
# bash handles no signal while it waits for a command in the foreground.
mpirun -q --allow-run-as-root --bind-to none lockstep generate --model "$model" --input "$requests" \
  --output "$results" --resume --deterministic "${layout[@]}" "${shard[@]}" "$@" &
job=$!

# Slurm requeues a preempted job by itself, but not one that runs out of time.
trap 'kill "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit 4' USR1
# Slurm kills what is left once this script ends, so it must outlast the saving of results.
trap 'wait "$job"; exit 4' TERM
wait "$job"
status=$?

# With status 3 every request has its result or its error record, so jobs that depend on this one may start.
exit $((status == 3 ? 0 : status))
