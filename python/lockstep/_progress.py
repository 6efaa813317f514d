import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def wants_bar(progress: bool | None) -> bool:
    """None means where someone may be watching: on a terminal, or in a notebook."""
    return ("ipykernel" in sys.modules or sys.stderr.isatty()) if progress is None else progress


@contextlib.contextmanager
def progress_bar(progress: bool | None, total: int | None, unit: str = "request") -> Iterator[Any]:
    """Gives a tqdm, or None. One that nobody asked for appears only in a call that takes a while."""
    if not wants_bar(progress):
        yield None
        return
    from tqdm.auto import tqdm  # Only now: a clone that is used in place needs nothing installed.

    with tqdm(total=total, unit=f" {unit}s", delay=0 if progress else 1, leave=bool(progress)) as bar:
        yield bar
