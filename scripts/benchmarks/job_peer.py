"""What the peers' programs in whole_job.py have in common. It imports nothing large, since memory counts."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # Exactly as many are generated: no engine stops at an end token.


@dataclass(frozen=True)
class Run:
    seconds: float  # Without loading.
    answers: list[list[int]]
    version: str


def read_requests(path: Path) -> list[Request]:
    lines = map(json.loads, path.read_text().splitlines())
    return [Request(line["prompt"], line["max_tokens"]) for line in lines]


def warm_up(requests: list[Request]) -> list[Request]:
    """A small job that makes a peer read its weights and compile its kernels before the clock starts."""
    return [Request(request.prompt[::-1], 3) for request in requests[:4]]


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or a folder, which becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder, path.name)
        Path(folder, path.name).rename(path)


def main(
    export: Callable[[str, Path], None], run: Callable[[Path, list[Request], int, dict[str, Any]], Run]
) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("weights", type=Path, help="the model in the peer's own format")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("export").add_argument("model")
    running = commands.add_parser("run")
    running.add_argument("requests", type=Path)
    running.add_argument("result", type=Path)
    running.add_argument("threads", type=int)
    running.add_argument("options", type=json.loads)
    args = parser.parse_args()
    if args.command == "export":
        export(args.model, args.weights)
    else:
        result = run(args.weights, read_requests(args.requests), args.threads, args.options)
        args.result.write_text(json.dumps(asdict(result)))
