"""The `lockstep generate` command that a model and keyword options stand for."""

import json
import os
import shutil
import subprocess
import sys
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from lockstep._errors import LockstepError
from lockstep._requests import Record, plain

# By these the engine would take itself for one rank of the job that this Python process belongs to.
LAUNCHER_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_SIZE", "SLURM_PROCID"}
# As defaults these travel in each request, since not all of their values have a form as a flag.
LIST_FIELDS = {"stop", "stop_token_ids", "allowed_token_ids", "bad_words", "logit_bias"}
# For other options, False is the same as leaving the flag out.
OFF_WHEN_FALSE = {"add_special_tokens", "skip_special_tokens", "add_generation_prompt", "parallel_tool_calls"}

# The keywords of vLLM's `LLM` that are no flags here.
VLLM_LAYOUT = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
VLLM_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
VLLM_SPEED_ONLY = {
    "block_size",
    "compilation_config",
    "disable_custom_all_reduce",
    "max_seq_len_to_capture",
    "use_tqdm_on_load",
}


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


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)


def _flag(name: str, value: Any) -> list[str]:
    if _is_collection(value) or (name in OFF_WHEN_FALSE and value is not None):
        value = json.dumps(value)
    if value is None or value is False:
        return []
    return ["--" + name.replace("_", "-") + ("" if value is True else f"={value}")]


def _take_layout(options: dict[str, Any]) -> dict[str, int]:
    layout = {}
    for ours, theirs in VLLM_LAYOUT.items():
        given = {options.pop(name, None) for name in (ours, theirs)} - {None}
        size = given.pop() if given else 1
        if given:
            raise LockstepError(f"{ours} and {theirs} are the same option, but have different values")
        if not isinstance(size, int) or size < 1:
            raise LockstepError(f"{ours} must be a whole number from 1, found {size!r}")
        layout[ours] = size
    return layout


class Command:
    """`options` are flags, with underscores for their dashes. `flags` are more, as they are typed."""

    def __init__(
        self, model: str | os.PathLike[str], options: dict[str, Any], flags: Sequence[str] = ()
    ) -> None:
        options = {name: plain(value) for name, value in options.items() if name not in VLLM_SPEED_ONLY}
        layout = _take_layout(options)
        self._ranks = layout["tp"] * layout["pp"] * layout["dp"]
        given = {variable: options.pop(name, None) for name, variable in VLLM_VARIABLES.items()}
        self._variables = {
            name: os.fspath(value) for name, value in given.items() if value not in (None, True, False)
        }
        if options.get("enable_prefix_caching") is False:
            options["no_prefix_reuse"] = True
        if isinstance(options.get("speculate"), bool):
            options["speculate"] = "on" if options["speculate"] else "off"
        if options.get("cpu_offload_gb") == 0:
            del options["cpu_offload_gb"]
        self.default_fields: Record = {
            name: options.pop(name) for name in sorted(LIST_FIELDS) if _is_collection(options.get(name))
        }
        options = {"model": os.fspath(model), **layout, **options}
        self._flags = [*(flag for name, value in options.items() for flag in _flag(name, value)), *flags]

    def start(self, *flags: str, **how: Any) -> subprocess.Popen[bytes]:
        """`how` is for Popen. Standard error is a pipe."""
        words = [*_launcher(self._ranks), find_program(), "generate", *flags, *self._flags]
        inherited = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
        # The engine has this Python fetch hub models, run chat templates, and find pip's NVIDIA libraries.
        env = {"LOCKSTEP_PYTHON": sys.executable, **inherited, **self._variables}
        try:
            return subprocess.Popen(words, stderr=subprocess.PIPE, env=env, **how)
        except OSError as error:
            raise LockstepError(f"cannot start {words[0]}: {error.strerror}") from None
