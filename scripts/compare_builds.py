#!/usr/bin/env python3
"""Compares two builds, for a change that should alter neither results nor speed.

Usage: scripts/compare_builds.py BEFORE AFTER CHECK..., where the first two are build folders.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parents[1] / "tests/fixtures"
# Those that the product opens: the hybrid's family is only in the tests.
MODELS = sorted(
    folder
    for folder in FIXTURES.iterdir()
    if folder.name != "hybrid"
    and any((folder / name).exists() for name in ("config.json", "lockstep.json", "2-gpu"))
)
KINDS: list[dict[str, Any]] = [
    {"temperature": 0, "prompt_logprobs": 2},
    {"n": 2, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
    {"beam_width": 3, "n": 2},
]


def lockstep(build: Path, *arguments: object, ranks: int = 1, stdin: str = "", **env: object) -> str | None:
    """What the program prints, or None if it refuses."""
    launcher = ["mpirun", "-q", "--allow-run-as-root", "--oversubscribe", "-n", ranks] if ranks > 1 else []
    done = subprocess.run(
        [str(word) for word in (*launcher, build / "bin/lockstep", *arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in env.items()},
    )
    return done.stdout if done.returncode == 0 else None


def compare_bits(builds: list[Path]) -> bool:
    """Of tokens and scores on the CPU, for every fixture, dtype and quantization, on 1 and 2 ranks."""
    rng = random.Random(1)
    header = rng.choices(range(60), k=35)
    prompts = [start + rng.choices(range(60), k=length) for start in ([], header) for length in (1, 18, 40)]
    requests = [{"prompt": p, "max_tokens": 12, "logprobs": 2, **kind} for p in prompts for kind in KINDS]
    stdin = "".join(json.dumps(request) + "\n" for request in requests)
    same = refused = different = 0
    for model, dtype, quantize, ranks in itertools.product(
        MODELS, ("fp32", "fp16", "bf16"), ("none", "int8", "int4"), (1, 2)
    ):
        flags = [
            "--model",
            model,
            "--input",
            "-",
            "--device",
            "cpu",
            "--dtype",
            dtype,
            "--quantize",
            quantize,
        ]
        outputs = [lockstep(build, "generate", *flags, ranks=ranks, stdin=stdin) for build in builds]
        before, after = (
            output and [json.loads(line) for line in output.split("\n") if line] for output in outputs
        )
        if before != after:
            different += 1
            print(f"different: {model.name} in {dtype}, quantize {quantize}, on {ranks} rank(s)")
        elif before:
            same += 1
        else:
            refused += 1
    print(f"bits: {same} runs are the same, {different} differ, and both builds refuse {refused}")
    return different == 0 and same > 0


def count_launches(build: Path, model: Path, flags: list[str], batch: int, ranks: int) -> int | None:
    request = {"prompt": list(range(1, 40)), "n": batch, "max_tokens": 5, "ignore_eos": True}
    with tempfile.NamedTemporaryFile("r") as report:
        output = lockstep(
            build,
            *("generate", "--model", model, "--input", "-", "--device", "cuda", "--dtype", "fp16", *flags),
            ranks=ranks,
            stdin=json.dumps(request),
            LOCKSTEP_CUDA_PLUGIN=build / "test-lib/liblockstep_cuda_host.so",
            LOCKSTEP_SIM_REPORT=report.name,
            LOCKSTEP_GPU_CHECK=0,
        )
        return sum(json.loads(line)["launches"] for line in report) if output else None


def compare_launches(builds: list[Path]) -> bool:
    """Of a short job on the simulated GPU, for every fixture and weight format."""
    formats = [[], ["--quantize", "int4"], ["--quantize", "fp8", "--kv-dtype", "fp8"]]
    changes = []
    for model, flags, (batch, ranks) in itertools.product(MODELS, formats, [(1, 1), (24, 1), (24, 2)]):
        before, after = (count_launches(build, model, flags, batch, ranks) for build in builds)
        if before != after:
            print(f"{model.name} {flags}, batch {batch} on {ranks} rank(s): {before} launches, then {after}")
        if before:
            changes.append((after or sys.maxsize) - before)
    more, fewer = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    print(f"launches: {len(changes)} jobs, {more} with more and {fewer} with fewer")
    return max(changes) <= 0


def compare_speed(builds: list[Path]) -> bool:
    """The builds take turns, so that a busy spell slows both. The median ratio must reach 97%."""
    passed = True
    shapes = [("smollm2-135m", 30), ("mamba-130m", 24), ("gptj-6b", 1), ("mamba2-2.7b", 2)]
    for (preset, layers), batch in itertools.product(shapes, (1, 16)):
        flags = ["--preset", preset, "--layers", layers, "--batch", batch, "--prompt-len", 128 // batch + 16]
        flags += ["--gen-len", 24, "--repeats", 1, "--device", "cpu", "--json"]
        ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
        for turn in range(21):
            reports = {
                b: json.loads(lockstep(b, "bench", *flags) or "") for b in builds[:: 1 if turn % 2 else -1]
            }
            for phase, found in ratios.items():
                before, after = (reports[build][f"{phase}_tokens_per_s"] for build in builds)
                found.append(after / before)
        for phase, found in ratios.items():
            median = statistics.median(found)
            print(
                f"{preset}, batch {batch}, {phase}: {median:.1%} ({min(found):.0%} to {max(found):.0%})",
                flush=True,
            )
            passed &= median >= 0.97
    return passed


def main() -> int:
    checks = {"bits": compare_bits, "launches": compare_launches, "speed": compare_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs=2, type=lambda name: Path(name).resolve())
    parser.add_argument("checks", nargs="+", choices=list(checks))
    arguments = parser.parse_args()
    outcomes = [checks[name](arguments.builds) for name in arguments.checks]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
