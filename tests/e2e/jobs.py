"""A job of random requests, one of them bad, that a test can start, disturb and resume."""

import os
import random
import subprocess
import time
from pathlib import Path

from harness import FIXTURES, command, environment, error_of, jsonl, run

KILLS = int(os.environ.get("LOCKSTEP_KILLS", "6"))


class Job:
    def __init__(self, folder, count, ranks=1, flags=(), model="gptj", replaced=None, logprobs=0):
        rng = random.Random(1)
        requests = [
            {"prompt": rng.choices(range(301), k=rng.randint(1, 20)), "max_tokens": rng.randint(1, 40)}
            for _ in range(count)
        ]
        requests[3] = {"custom_id": "bad", "prompt": [999]}
        for position, request in (replaced or {}).items():
            requests[position] = request
        self.input, self.output, self.ranks = folder / "in.jsonl", folder / "out.jsonl", ranks
        self.side_file = folder / "out.jsonl.pending"
        self.input.write_text(jsonl(requests))
        self.arguments = ["generate", "--model", FIXTURES / model, "--device", "cpu", "--dtype", "fp32"]
        self.arguments += ["--threads", 1, "--input", self.input, *flags]
        self.arguments += [] if logprobs is None else ["--logprobs", logprobs]

    def unbroken(self):
        return run("lockstep", *self.arguments, "--output", "-", ranks=self.ranks, status=3).stdout.encode()

    def run(self, *flags):
        return run("lockstep", *self.arguments, "--output", self.output, *flags, ranks=self.ranks, status=3)

    def refusal(self, *flags):
        return error_of("lockstep", *self.arguments, "--output", self.output, *flags, ranks=self.ranks)

    def size(self):
        return self.output.stat().st_size if self.output.exists() else 0

    def start(self, *flags, **options):
        arguments = command(
            "lockstep", *self.arguments, "--output", self.output, "--resume", *flags, ranks=self.ranks
        )
        return subprocess.Popen(
            arguments,
            stderr=subprocess.PIPE,
            stdin=subprocess.DEVNULL,
            text=True,
            env=environment(),
            **options,
        )

    def start_and_wait_for_results(self, *flags):
        before = self.size()
        return wait_until(lambda: self.size() > before, self.start(*flags))


def wait_until(holds, process):
    deadline = time.monotonic() + 120
    while not holds():
        assert process.poll() is None, process.stderr.read()
        if time.monotonic() > deadline:
            process.kill()
        time.sleep(0.002)
    return process


def ranks_of(mpirun):
    """The process ids of its ranks, in rank order."""
    children = Path(f"/proc/{mpirun.pid}/task/{mpirun.pid}/children").read_text().split()
    ranks = {
        Path(f"/proc/{pid}/environ").read_bytes().split(b"OMPI_COMM_WORLD_RANK=")[1][:1]: pid
        for pid in children
    }
    return [int(ranks[rank]) for rank in sorted(ranks)]
