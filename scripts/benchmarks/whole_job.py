#!/usr/bin/env python3
"""Times a whole job of 64 chats on the CPU in Lockstep, llama.cpp and OpenVINO GenAI, at 16, 8 and 4 bits.

Every engine gets the same prompt ids, decodes greedily, and writes the same number of tokens for each chat.
Each run is a process of its own, under one cap on memory; its time leaves out loading. The work folder keeps
the peers' models, the requests, each run's answers, and table.md. Example: whole_job.py --work-dir job
"""

import argparse
import json
import shlex
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import job_peer
import mixed_chats
from memory_cap import run_capped

HERE = Path(__file__).resolve().parent
PEER_PROGRAMS = {"llama.cpp": HERE / "llama_cpp_job.py", "openvino": HERE / "openvino_job.py"}
ENGINES = ["lockstep", "ranks", *PEER_PROGRAMS]  # "ranks" is Lockstep with a rank for each thread.
LOCKSTEP_WIDTHS = {16: [], 8: ["--quantize", "int8"], 4: ["--quantize", "int4"]}
JUDGED_CHATS = 16
WORST_LOSS = 1.2  # In nats a token. SmolLM2-360M's greedy text scores 0.45, and about 0.6 from 4-bit weights.
LEAST_VARIETY = 0.1  # Distinct tokens, as a share of all: mere repetition has a low loss too.


@dataclass(frozen=True)
class Setting:
    """One way to run a peer."""

    weights: str
    options: dict[str, Any] = field(default_factory=dict)


def llama_cpp_settings(file_type: str) -> dict[str, Setting]:
    file = f"{file_type}.gguf"
    return {
        "split-cache-flash": Setting(file, {"flash_attention": True, "unified": False}),
        "one-cache-flash": Setting(file, {"flash_attention": True, "unified": True}),
        "split-cache": Setting(file, {"flash_attention": False, "unified": False}),
    }


def openvino_settings(tuned: Setting, default: Setting) -> dict[str, Setting]:
    small_cache = {**tuned.options, "KV_CACHE_PRECISION": "u8"}
    return {
        "8-bit-cache-long-steps": Setting(tuned.weights, {**small_cache, "step_tokens": 1024}),
        "8-bit-cache": Setting(tuned.weights, small_cache),
        "16-bit-cache": Setting(tuned.weights, {**tuned.options, "KV_CACHE_PRECISION": "f16"}),
        "defaults": default,
    }


def input_groups(size: int) -> dict[str, Any]:
    """OpenVINO rounds a product's inputs to 8 bits in groups. Larger ones than its default 32 are faster."""
    return {"DYNAMIC_QUANTIZATION_GROUP_SIZE": size}


# The first of each is the one that runs unless --settings says otherwise.
SETTINGS = {
    "llama.cpp": {
        16: llama_cpp_settings("bf16"),
        8: llama_cpp_settings("Q8_0"),
        4: llama_cpp_settings("Q4_0"),
    },
    "openvino": {
        16: openvino_settings(Setting("bf16"), Setting("bf16")),
        # The largest groups that divide SmolLM2-360M's widths, and at 4 bits its weights' groups.
        8: openvino_settings(
            Setting("int8_sym", input_groups(320)), Setting("int8_asym", {"KV_CACHE_PRECISION": "u8"})
        ),
        4: openvino_settings(
            Setting("int4_sym", input_groups(64)), Setting("int4_asym", {"KV_CACHE_PRECISION": "u8"})
        ),
    },
}


@dataclass(frozen=True)
class Contender:
    width: int
    engine: str
    setting: str  # A key of SETTINGS, or Lockstep's extra flags.


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.folder: Path = args.work_dir / Path(args.model).name
        self.request_file = self.folder / "requests.jsonl"
        if not self.request_file.exists():
            self.write_requests()
        self.requests = job_peer.read_requests(self.request_file)

    def lockstep(self, *flags: object) -> list[str]:
        command = [self.args.lockstep, "generate", "--device", "cpu", "--model", self.args.model, *flags]
        return [str(word) for word in command]

    def ask_lockstep(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For work that is not timed."""
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = subprocess.run(self.lockstep("--input", "-"), input=lines, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def write_requests(self) -> None:
        import transformers

        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.args.model)
        with job_peer.staged(self.request_file) as path, path.open("w") as file:
            for messages, length in mixed_chats.chats():
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                request = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
                print(json.dumps(request), file=file)

    def peer(self, who: Contender, *arguments: object) -> list[str]:
        return [
            str(word) for word in (sys.executable, PEER_PROGRAMS[who.engine], self.weights(who), *arguments)
        ]

    def weights(self, who: Contender) -> Path:
        return self.folder / who.engine / SETTINGS[who.engine][who.width][who.setting].weights

    def export(self, who: Contender) -> None:
        if who.engine in PEER_PROGRAMS and not self.weights(who).exists():
            subprocess.run(self.peer(who, "export", self.args.model), check=True)

    def run_peer(self, who: Contender) -> tuple[job_peer.Run, int]:
        result = self.folder / "result.json"
        options = json.dumps(SETTINGS[who.engine][who.width][who.setting].options)
        command = self.peer(who, "run", self.request_file, result, self.args.threads, options)
        peak = run_capped(command, self.args.memory_gb * 1e9, self.folder / "log.txt")
        return job_peer.Run(**json.loads(result.read_text())), peak

    def run_lockstep(self, who: Contender) -> tuple[job_peer.Run, int]:
        results, summary_file = self.folder / "results.jsonl", self.folder / "summary.json"
        ranks = self.args.threads if who.engine == "ranks" else 1
        command = self.lockstep(
            *("--input", self.request_file, "--output", results, "--overwrite", "--summary", summary_file),
            *("--threads", self.args.threads // ranks),
            *("--memory-limit", int(self.args.memory_gb * 0.8e9 / ranks)),
            *LOCKSTEP_WIDTHS[who.width],
            *shlex.split(who.setting),
        )
        if who.engine == "ranks":
            command = ["mpirun", "-q", "-n", str(ranks), *command]
        peak = run_capped(command, self.args.memory_gb * 1e9, self.folder / "log.txt")
        answers = [json.loads(line)["choices"][0]["token_ids"] for line in results.read_bytes().splitlines()]
        summary = json.loads(summary_file.read_text())
        return job_peer.Run(summary["seconds"], answers, summary["version"]), peak

    def loss(self, answers: list[list[int]]) -> float:
        """How unlikely the unquantized model finds the answers to the shortest prompts, in nats a token."""
        pairs = sorted(zip(self.requests, answers, strict=True), key=lambda pair: len(pair[0].prompt))
        pairs = pairs[:JUDGED_CHATS]
        results = self.ask_lockstep(
            [
                {"prompt": request.prompt + answer, "max_tokens": 0, "prompt_logprobs": 0}
                for request, answer in pairs
            ]
        )
        return -mean(
            logprob
            for (_, answer), result in zip(pairs, results, strict=True)
            for logprob in result["prompt_logprobs"][-len(answer) :]
        )

    def measure(self, who: Contender) -> dict[str, Any]:
        run, peak = self.run_peer(who) if who.engine in PEER_PROGRAMS else self.run_lockstep(who)
        lengths, wanted = [len(a) for a in run.answers], [request.max_tokens for request in self.requests]
        if lengths != wanted:
            raise RuntimeError(f"its answers have {lengths} tokens; expected {wanted}")
        distinct = len({token for answer in run.answers for token in answer})
        if distinct < LEAST_VARIETY * sum(lengths):
            raise RuntimeError(f"its answers make no sense: {distinct} distinct tokens in {sum(lengths)}")
        loss = self.loss(run.answers)
        if loss > WORST_LOSS:
            raise RuntimeError(f"its answers make no sense: their loss is {loss:.2f}, over {WORST_LOSS}")
        return {"who": asdict(who), "peak_bytes": peak, "loss": loss, **asdict(run)}


def contenders(args: argparse.Namespace) -> list[Contender]:
    def settings(width: int, engine: str) -> list[str]:
        if engine not in PEER_PROGRAMS:
            return args.lockstep_flags or [""]
        known = list(SETTINGS[engine][width])
        return [name for name in known if {name, "all"} & set(args.settings)] if args.settings else known[:1]

    return [Contender(w, e, setting) for w in args.widths for e in args.engines for setting in settings(w, e)]


def table(records: list[dict[str, Any]], requests: list[job_peer.Request]) -> str:
    runs: dict[Contender, list[dict[str, Any]]] = {}
    for record in records:
        runs.setdefault(Contender(**record["who"]), []).append(record)
    seconds = {who: median(run["seconds"] for run in own) for who, own in runs.items()}
    prompt_tokens = sum(len(request.prompt) for request in requests)
    generated = sum(request.max_tokens for request in requests)
    lines = [
        f"{len(requests)} chats: {prompt_tokens:,} prompt tokens, {generated:,} generated.",
        "",
        "| Bits | Engine | Setting | Runs | Seconds | Generated tokens/s | ÷ best peer | Peak GB | Loss |",
        "|---" * 9 + "|",
    ]
    for who in sorted(runs, key=lambda who: (-who.width, ENGINES.index(who.engine), seconds[who])):
        times = [run["seconds"] for run in runs[who]]
        peers = [
            s for other, s in seconds.items() if other.width == who.width and other.engine in PEER_PROGRAMS
        ]
        cells = [
            *(who.width, who.engine, who.setting, len(times)),
            f"{seconds[who]:.2f} ±{(max(times) - min(times)) / 2 / seconds[who]:.0%}",
            f"{generated / seconds[who]:.0f}",
            f"{min(peers) / seconds[who]:.2f}" if peers else "–",
            f"{max(run['peak_bytes'] for run in runs[who]) / 1e9:.2f}",
            f"{max(run['loss'] for run in runs[who]):.2f}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    versions = {record["who"]["engine"]: record["version"] for record in records}
    return "\n".join([*lines, "", "; ".join(f"{engine}: {v}" for engine, v in versions.items()), ""])


def parse_arguments() -> argparse.Namespace:
    settings = {name for widths in SETTINGS.values() for named in widths.values() for name in named}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="of the Llama family")
    parser.add_argument("--widths", nargs="+", type=int, choices=LOCKSTEP_WIDTHS, default=[16, 8, 4])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument(
        "--settings",
        nargs="+",
        choices=["all", *sorted(settings)],
        help="of the peers (default: for each, the fastest on the machine in docs/performance.md)",
    )
    parser.add_argument(
        "--lockstep-flags",
        action="append",
        help="each gives Lockstep a row with these flags, as in --lockstep-flags='--max-batch 16'",
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 only exports the models")
    parser.add_argument("--append", action="store_true", help="keep the earlier runs in the table")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--memory-gb", type=float, default=4, help="the cap on a run's resident memory")
    parser.add_argument("--lockstep", type=Path, default=HERE.parents[1] / "build/bin/lockstep")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    bench = Bench(args)
    for who in contenders(args):
        bench.export(who)
    record_file = bench.folder / "runs.jsonl"
    with record_file.open("a" if args.append or args.rounds == 0 else "w") as file:
        # The engines take turns, so that a slow spell of the machine falls on all of them.
        for who in contenders(args) * args.rounds:
            name = f"{who.engine} at {who.width} bits {who.setting}".strip()
            try:
                record = bench.measure(who)
            except RuntimeError as error:
                sys.exit(f"{name}: {error}")
            print(json.dumps(record), file=file, flush=True)
            print(f"{name}: {record['seconds']:.2f} s", file=sys.stderr)
    text = table([json.loads(line) for line in record_file.read_text().splitlines()], bench.requests)
    (bench.folder / "table.md").write_text(text, "utf-8")
    print(text, end="")


if __name__ == "__main__":
    main()
