#!/usr/bin/env bash
# Runs examples/job.slurm on a private one-node Slurm with made-up GPUs: to its time limit, requeued, and as an
# array. Each must give the bytes of an unbroken run. It needs root, a build, Debian's slurm-wlm, and a few minutes.
set -Eeuo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
cd "$work"
export PATH=$root/build/bin:$PATH SLURM_CONF=$work/slurm.conf

host=$(hostname -s)
cat >slurm.conf <<END
ClusterName=check
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
AuthInfo=socket=$work/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation=$work
SlurmdSpoolDir=$work
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
END
touch gpu{0..3}
echo "Name=gpu File=$work/gpu[0-3]" >gres.conf
mungekey --create --keyfile munge.key
trap 'scancel --name lockstep; kill $(jobs -p); wait; rm -rf "$work"' EXIT
munged --foreground --force --key-file munge.key --socket munge.socket --pid-file munge.pid --seed-file munge.seed 2>munge.log &
until [[ -S munge.socket ]]; do sleep 0.1; done
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &

trap 'echo "FAILED at line $LINENO" >&2; tail -n 20 ./*.log >&2' ERR

await() {
  for _ in $(seq 600); do
    if "$@"; then return; fi
    sleep 0.5
  done
  echo "Waited in vain for: $*" >&2
  false
}
node_is_idle() { [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; }
has_completed() { [[ $(squeue --noheader --states=all --jobs="$1" --format=%T | sort -u) == COMPLETED ]]; }
submit() {
  sbatch --parsable --nodes=1 --ntasks-per-node=2 --gpus-per-node=2 --output="$1.log" "${@:2}" \
    "$root/examples/job.slurm" "$model" requests.jsonl "$1" "${flags[@]}"
}
passes() {
  cmp whole "$1"
  echo "ok: $2"
}

model=$root/tests/fixtures/mamba
flags=(--device cpu --threads 1 --max-tokens 3000 --ignore-eos)
seq -f '{"prompt": "the rank %g"}' 3000 | sed '6s/prompt/misspelt/' >requests.jsonl
await node_is_idle

srun --mpi=pmix --ntasks=2 lockstep generate --model "$model" --input requests.jsonl --output whole "${flags[@]}" 2>srun.log || (($? == 3))
echo "ok: srun --mpi=pmix connects the ranks"
srun --mpi=none --ntasks=2 lockstep generate --model "$model" --prompt a 2>&1 | tee unconnected.log >/dev/null || true
grep -q "each would run the whole job" unconnected.log
echo "ok: srun without PMIx is refused"

job=$(submit requeued)
await test -s requeued
scontrol requeue "$job"
await has_completed "$job"
grep -q "over 2 attempts" requeued.log # Which it knows only if the first had time to save.
grep -q "resuming after" requeued.log
passes requeued "a job that Slurm requeues goes on"

# Slurm looks at time limits every 30 s, and then finds this one due.
job=$(submit timed --time=1)
await has_completed "$job"
grep -q "resuming after" timed.log
passes timed "a job near its time limit requeues itself"

job=$(submit array --array=0-2)
await test -s array.part-1
scontrol requeue "${job}_1"
await has_completed "$job"
lockstep merge array array.part-* 2>merge.log || (($? == 3))
passes array "the parts of an array, one of them requeued, merge"
