"""Measures chat templates and structured output on SmolLM2-135M-Instruct, each beside a peer in the same run.

Usage: chat.py [prompts] [schema] [compiling]. The first needs transformers, and checks the ids against it.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = 5

Record = dict[str, Any]

FIELDS: Record = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "city": {"type": "string"},
    "job": {"type": "string", "maxLength": 40},
    "employed": {"type": "boolean"},
    "mood": {"enum": ["happy", "neutral", "sad"]},
    "height": {"type": "number"},
    "born": {"type": "string", "format": "date"},
    "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "summary": {"type": "string", "maxLength": 200},
}


def run_job(requests: list[Record], *flags: str) -> tuple[list[Record], Record]:
    """The results, and the job's own summary, whose time leaves out loading."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
        files = ["--input", "in.jsonl", "--output", "out.jsonl", "--summary", "summary.json"]
        command = [str(ROOT / "build" / "bin" / "lockstep"), "generate", "--model", MODEL, *files, *flags]
        command += ["--speculate", "off"]  # Guesses would hide what masks cost.
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        results = [json.loads(line) for line in Path(folder, "out.jsonl").read_bytes().splitlines()]
        return results, json.loads(Path(folder, "summary.json").read_text())


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def prompts() -> None:
    import transformers

    rng = random.Random(1)
    words = (ROOT / "LICENSE").read_text().split()

    def message(role: str, length: int) -> Record:
        start = rng.randrange(len(words) - length)
        return {"role": role, "content": " ".join(words[start : start + length])}

    chats = [
        [message("system", 20), message("user", 40), message("assistant", 40), message("user", 40)]
        for _ in range(10_000)
    ]
    requests = [{"messages": chat, "max_tokens": 0} for chat in chats]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    longer = ROOT / "tests" / "fixtures" / "chat_templates" / "thinking.jinja"
    for name, flags in [("SmolLM2's template", []), ("one like Qwen3's", ["--chat-template", str(longer)])]:
        options: Record = {
            "chat_template": longer.read_text() if flags else None,
            "add_generation_prompt": True,
        }
        ours, theirs = [], []
        for _ in range(TURNS):
            _, summary = run_job(requests, *flags)
            ours.append(len(chats) / summary["seconds"])
            start = time.perf_counter()
            wanted = [tokenizer.apply_chat_template(chat, **options)["input_ids"] for chat in chats]
            theirs.append(len(chats) / (time.perf_counter() - start))
        results, _ = run_job(requests, *flags, "--return-token-ids")
        if [result["prompt_token_ids"] for result in results] != wanted:
            sys.exit(f"with {name}, the ids differ from transformers'")
        print(f"{name}, {summary['prompt_tokens'] / len(chats):.0f} tokens a conversation, the same ids:")
        print(f"  {spread(ours, ',.0f')} conversations/s; transformers {spread(theirs, ',.0f')}", flush=True)


def person(index: int, fields: Record) -> Record:
    rng = random.Random(index)
    name, job = rng.choice(["Ada", "Bo", "Cyrus", "Dagny"]), rng.choice(["baker", "pilot"])
    who = f"{name}, {rng.randint(20, 80)}, a {job}"
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {
        "messages": [{"role": "user", "content": f"Describe as JSON: {who} from Oslo who likes chess."}],
        "temperature": 0.7,
        "max_tokens": 200,
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}},
    }


def beside_free_text(title: str, requests: list[Record]) -> None:
    """The free job writes as many tokens for each prompt, so the two run the same steps."""
    shares = []
    for _ in range(TURNS):
        results, constrained = run_job(requests, "--max-batch", "16")
        lengths = [result["usage"]["completion_tokens"] for result in results]
        free_requests = [
            {**request, "response_format": None, "max_tokens": length, "ignore_eos": True}
            for request, length in zip(requests, lengths, strict=True)
        ]
        _, free = run_job(free_requests, "--max-batch", "16")
        shares.append(free["seconds"] / constrained["seconds"])
    speed = f"{sum(lengths) / constrained['seconds']:.0f} tokens/s"
    print(f"{title}: {speed}, {spread(shares, '.1%')} of the speed without one", flush=True)


def schema() -> None:
    beside_free_text("one schema of 10 fields", [person(index, FIELDS) for index in range(48)])


def compiling() -> None:
    requests = [person(i, {f"{name}_{i}": field for name, field in FIELDS.items()}) for i in range(48)]
    beside_free_text("another schema in each request", requests)


if __name__ == "__main__":
    BENCHMARKS = {"prompts": prompts, "schema": schema, "compiling": compiling}
    for chosen in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[chosen]()
