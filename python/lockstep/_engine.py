"""A running `lockstep generate`, spoken to in JSON Lines."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.parse
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from lockstep._log import EngineLog

Record = dict[str, Any]

# By these the engine would take itself for one rank of the job that this Python process belongs to.
LAUNCHER_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_SIZE", "SLURM_PROCID"}


class LockstepError(RuntimeError):
    """A failure, in the engine's own words."""


class LockstepWarning(UserWarning):
    """A warning, in the engine's own words."""


def _clones() -> Iterator[Path]:
    """The clone that this package lies in, then the one that it was installed from."""
    yield Path(__file__).resolve().parents[2]
    import importlib_metadata  # Only now: a clone that is used in place needs nothing installed.

    for installed in importlib_metadata.distributions(name="lockstep"):
        if installed.origin and installed.origin.url.startswith("file://"):
            yield Path(urllib.parse.unquote(installed.origin.url.removeprefix("file://")))


def find_program() -> str:
    if found := os.environ.get("LOCKSTEP_PROGRAM") or shutil.which("lockstep"):
        return found
    for clone in _clones():
        if found := shutil.which(clone / "build" / "bin" / "lockstep"):
            return found
    raise LockstepError(
        "found no lockstep program. Build or install it, then put it on PATH or name it in LOCKSTEP_PROGRAM"
    )


def _launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return []
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", "-q", *as_root, "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if value is not None and value is not False:
            flags.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    return flags


def _send(stream: IO[bytes], lines: list[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError):  # The reader reports why the engine has gone.
        stream.writelines(lines)
        stream.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if process.stdin is not None:
            process.stdin.close()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()
    if process.stdout is not None:
        process.stdout.close()


class Engine:
    """Holds a model loaded until close(). Calls from several threads take turns."""

    def __init__(self, ranks: int, options: dict[str, Any], verbose: bool) -> None:
        command = [*_launcher(ranks), find_program(), "generate", "--input", "-", *_flags(options)]
        inherited = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
        # The engine has this Python fetch hub models, run chat templates, and find pip's NVIDIA libraries.
        env = {"LOCKSTEP_PYTHON": sys.executable, **inherited}
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=env)
        except OSError as error:
            raise LockstepError(f"cannot start {command[0]}: {error.strerror}") from None
        self.close = weakref.finalize(self, _stop, self._process)
        self._turn = threading.Lock()
        assert self._process.stderr is not None
        self.log = EngineLog(self._process.stderr, verbose)

    def run(self, requests: Sequence[Record]) -> list[Record]:
        """One result or error record for each request, in order."""
        lines = [json.dumps(request, allow_nan=False).encode() + b"\n" for request in requests]
        with self._turn:
            if not self.close.alive:
                raise LockstepError("this pipeline is closed")
            # Results must be read while requests are written, or both pipes fill.
            writer = threading.Thread(target=_send, args=(self._process.stdin, lines), daemon=True)
            writer.start()
            try:
                results = [self._read_result() for _ in lines]
            except BaseException:  # Ctrl-C too: unread results would be taken for those of the next call.
                self._process.terminate()
                self.close()
                raise
            writer.join()
            return results

    def _read_result(self) -> Record:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if line.endswith(b"\n"):
            result: Record = json.loads(line)
            return result
        status = self._process.wait()
        log = self.log.ending()
        message = log.partition("error: ")[2]
        raise LockstepError(message or f"the engine ended with status {status}:\n{log}")
