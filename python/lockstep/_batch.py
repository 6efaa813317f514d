"""A job from Python that keeps its results in a file, and can be resumed."""

import contextlib
import ctypes
import functools
import json
import os
import re
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lockstep._command import Command
from lockstep._errors import LockstepError, LockstepWarning
from lockstep._log import EngineLog
from lockstep._progress import progress_bar, wants_bar
from lockstep._requests import Items, Record, request_line

DONE = (0, 3)  # Exit statuses.
PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def nameless_file(folder: Path, content: Iterable[bytes]) -> Iterator[str]:
    """A path by which the engine can read `content`. The file goes with this process, however that ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(content)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def resume_flags(resume: bool, overwrite: bool, retry_errors: bool) -> list[str]:
    if overwrite and (resume or retry_errors):
        raise LockstepError("give either resume or overwrite, not both")
    chosen = {"--resume": resume or retry_errors, "--overwrite": overwrite, "--retry-errors": retry_errors}
    return [flag for flag, on in chosen.items() if on]


def run_to_end(
    command: Command,
    flags: list[str],
    *,
    verbose: bool = False,
    progress: bool | None = False,
    reword: Callable[[str], str] = str,
    unit: str = "request",
    stdout: int | None = None,
) -> tuple[int, list[str]]:
    """Returns the engine's exit status and warnings. If this process ends, the engine saves and stops."""
    stop_with_parent = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
    style = ["--progress=bar"] if wants_bar(progress) else []
    with progress_bar(progress, None, unit) as bar:

        def show(done: int, total: int) -> None:
            if bar is not None:
                bar.total = total
                bar.update(done - bar.n)

        process = command.start(
            *flags, *style, stdin=subprocess.DEVNULL, stdout=stdout, preexec_fn=stop_with_parent
        )
        assert process.stderr is not None
        log = EngineLog(process.stderr, verbose, reword, show)
        try:
            process.wait()
        finally:
            process.terminate()
            process.wait()
        if process.returncode not in DONE:
            raise log.failure(process.returncode)
        found = log.take_warnings()
        if bar is not None and bar.total:
            show(bar.total, bar.total)
    return process.returncode, found


def read_results(path: Path) -> Iterator[Record]:
    with path.open("rb") as lines:
        yield from map(json.loads, lines)


def _by_index(message: str) -> str:
    return re.sub(
        r"(failed (?:like|at)) line (\d+):", lambda found: f"{found[1]} request {int(found[2]) - 1}:", message
    )


def run_batch(
    model: str | os.PathLike[str],
    requests: Iterable[Any],
    output: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    retry_errors: bool = False,
    progress: bool | None = None,
    verbose: bool = False,
    **options: Any,
) -> Iterator[Record]:
    """Runs prompts or requests as `lockstep generate` does, and then reads the results from `output`.

    With `resume`, the same call finishes a job that was cut short. Options are those of `pipeline`.
    """
    if isinstance(requests, str | os.PathLike):
        raise TypeError("requests must be an iterable of prompts or requests; lockstep generate runs a file")
    if not Path(output).absolute().parent.is_dir():
        raise LockstepError(f"cannot write {output}: its folder does not exist")
    progress = options.pop("use_tqdm", progress)
    sampling_params = options.pop("sampling_params", None)
    command, path = Command(model, options), Path(output).absolute()
    flags = [f"--output={path}", *resume_flags(resume, overwrite, retry_errors)]
    lines = (
        request_line(each, command.default_fields) for each in Items(requests).requests({}, sampling_params)
    )
    with nameless_file(path.parent, lines) as spool:
        _, found = run_to_end(
            command, [f"--input={spool}", *flags], verbose=verbose, progress=progress, reword=_by_index
        )
    for message in found:
        warnings.warn(message, LockstepWarning, stacklevel=2)
    return iter([]) if options.get("dry_run") else read_results(path)
