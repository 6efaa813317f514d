"""Times `--speculate auto` and `off` in turns on SmolLM2-360M-Instruct, and checks that results are equal.

Usage: speculation.py [WORKLOAD...] [--turns N] [-- FLAGS OF GENERATE]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Record = dict[str, Any]

MISSPELT = [
    "The ferry to the island leaves at seven every morning, exept on Sundays. Passengers who bring a bicycle"
    " should arrive twenty minutes early, becuase there is room for only twelve on the lower deck. The "
    "crossing takes about an hour in calm weather. On the island, a narrow road leads from the harbour to "
    "the lighthouse, where a small museum tells the story of the familys who kept the lamp burning for two "
    "hundred years. The last boat returns at six, and there is no hotel, so visitors who miss it must ask "
    "the warden for a bed in the old school.",
    "Our library will close for three weeks in March while the roof is repaired. Books that are due during "
    "that time may be kept untill we open again, and no fines will be charged. The reading group will meet "
    "in the town hall, on the first floor, at the usual hour. If you have ordered a book from another "
    "branch, you will recieve a message when it can be collected from the post office. We are sorry for the "
    "trouble, and we hope that you will enjoy the new windows and the warmer rooms when the work is "
    "finnished.",
]
CODE = [
    (
        "Rename the variable `total` to `subtotal`",
        '''def price_of_order(items, discounts, tax_rate):
    """Returns what the customer pays, in cents."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        price = item.unit_price * item.quantity
        if item.name in discounts:
            price -= price * discounts[item.name] // 100
        total += price
    shipping = 0 if total >= 5000 else 495
    tax = round(total * tax_rate)
    return total + shipping + tax''',
    ),
    (
        "Change the default of `retries` from 3 to 5",
        """def read_sensor(port, retries=3, pause=0.5):
    last_error = None
    for attempt in range(retries):
        try:
            port.write(b"READ")
            line = port.readline().decode("ascii").strip()
            name, value = line.split("=")
            return {"name": name, "value": float(value), "attempt": attempt}
        except (OSError, ValueError) as error:
            last_error = error
            time.sleep(pause * (attempt + 1))
    raise RuntimeError("the sensor does not answer") from last_error""",
    ),
]
TOPICS = ["a lighthouse keeper's last night", "why bread rises", "a walk through a city in winter", "tides"]
FIELDS = {
    "first_name": "string",
    "last_name": "string",
    "age": "integer",
    "occupation": "string",
    "city": "string",
    "email_address": "string",
}


def chat(content: str, **fields: Any) -> Record:
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 256, **fields}


def spelling() -> list[Record]:
    return [chat(f"Correct the spelling in this text. Reply with the whole text.\n\n{t}") for t in MISSPELT]


def code() -> list[Record]:
    return [
        chat(f"{change}. Reply with only the whole function.\n\n```python\n{source}\n```", stop="\n```\n")
        for change, source in CODE
    ]


def extraction() -> list[Record]:
    rng = random.Random(1)
    properties = {name: {"type": kind} for name, kind in FIELDS.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*FIELDS],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    requests = []
    for _ in range(24):
        first = rng.choice(["Amara", "Bruno", "Chen", "Dagny", "Emeka", "Farah", "Goran", "Hana", "Ines"])
        last = rng.choice(["Okafor", "Lindqvist", "Moreau", "Tanaka", "Petrov", "Alvarez", "Whitfield"])
        job = rng.choice(["nurse", "bus driver", "piano teacher", "civil engineer", "baker", "translator"])
        city = rng.choice(["Lisbon", "Nairobi", "Osaka", "Tallinn", "Montreal", "Valparaiso", "Leeds"])
        age, email = rng.randint(21, 69), f"{first[0]}.{last}@example.org".lower()
        text = rng.choice(
            [
                f"{first} {last}, {age}, works as a {job} in {city}. Write to {email}.",
                f"Our new {job} in {city} is {first} {last} ({email}), who is {age} years old.",
                f"From: {email}. My name is {first} {last}. I am a {job}, aged {age}, and live in {city}.",
            ]
        )
        requests.append(chat(f"Extract {', '.join(FIELDS)} as JSON.\n\n{text}", response_format=form))
    return requests


def writing() -> list[Record]:
    return [chat(f"Write about {topic}.", temperature=0.8, max_tokens=96) for topic in TOPICS]


def full_batch() -> list[Record]:
    return [chat(f"Write about {topic}.", temperature=0.8, max_tokens=64, n=16) for topic in TOPICS]


# Each one's requests and batch.
WORKLOADS = {
    "spelling": (spelling, 1),
    "code": (code, 1),
    "json": (extraction, 4),
    "writing": (writing, 1),
    "full-batch": (full_batch, 64),
}


def run_job(requests: list[Record], *flags: str) -> tuple[list[Record], Record]:
    """The results without their time stamp, and the job's own summary, whose time leaves out loading."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
        files = ["--input", "in.jsonl", "--output", "out.jsonl", "--summary", "summary.json"]
        command = [str(ROOT / "build" / "bin" / "lockstep"), "generate", "--model", MODEL, *files, *flags]
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        lines = Path(folder, "out.jsonl").read_bytes().splitlines()
        results = [json.loads(line) | {"created": 0} for line in lines]
        return results, json.loads(Path(folder, "summary.json").read_text())


def measure(name: str, turns: int, flags: list[str]) -> None:
    make_requests, batch = WORKLOADS[name]
    requests = [request | {"logprobs": True} for request in make_requests()]
    summaries: dict[str, list[Record]] = {"off": [], "auto": []}
    expected = None
    for turn in range(turns):
        for mode in sorted(summaries, reverse=turn % 2 == 0):
            results, summary = run_job(requests, "--max-batch", str(batch), "--speculate", mode, *flags)
            expected = expected or results
            if results != expected:
                sys.exit(f"{name}: the results of --speculate {mode} differ from the first run's")
            summaries[mode].append(summary)
    off, auto = summaries["off"], summaries["auto"]
    gains = [plain["seconds"] / guessed["seconds"] for plain, guessed in zip(off, auto, strict=True)]
    seconds = [statistics.median(summary["seconds"] for summary in runs) for runs in (off, auto)]
    print(
        f"| {name} | {batch} | {off[0]['steps']} | {auto[0]['steps']} "
        f"| {auto[0]['accepted_tokens']} of {auto[0]['guessed_tokens']} "
        f"| {seconds[0]:.2f} | {seconds[1]:.2f} "
        f"| {statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f}) |",
        flush=True,
    )


def main() -> None:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"Of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args(words[:end])
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"expected some of {', '.join(WORKLOADS)}, found {', '.join(sorted(unknown))}")
    print(
        "| Work | Batch | Steps, off | Steps, auto | Right guesses "
        "| Seconds, off | Seconds, auto | Speed-up |"
    )
    print("|---" * 8 + "|")
    for name in arguments.workloads or WORKLOADS:
        measure(name, arguments.turns, words[end + 1 :])


if __name__ == "__main__":
    main()
