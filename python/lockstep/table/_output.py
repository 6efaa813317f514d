"""A table job's output file, and the folder beside it that holds the engine's results."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from lockstep._errors import LockstepError
from lockstep.table._sources import format_of


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class Output:
    """The table appears only when it is whole. One that this job did not write is replaced only if asked."""

    def __init__(self, path: Path, resumes: bool, overwrites: bool) -> None:
        self.path, self.kind = path, format_of(path)
        self.folder = Path(f"{path}.lockstep")
        self._record = self.folder / "written.sha256"
        if not path.absolute().parent.is_dir() or path.is_dir():
            raise LockstepError(f"cannot write {path}: it must be a file in a folder that exists")
        has_begun = self.folder.is_dir() and any(self.folder.iterdir())
        if overwrites or not (has_begun or path.exists()):
            return
        if not resumes:
            found = path if path.exists() else self.folder
            raise LockstepError(
                f"{found} exists. Use --resume to finish its job, or --overwrite to replace it"
            )
        if path.exists() and not (self._record.exists() and self._record.read_text() == _digest(path)):
            raise LockstepError(
                f"{path} exists, and is not what this job wrote. "
                "Move it away and --resume, or use --overwrite to start again"
            )

    @contextlib.contextmanager
    def work_folder(self) -> Iterator[Path]:
        self.folder.mkdir(exist_ok=True)
        try:
            yield self.folder
        finally:
            with contextlib.suppress(OSError):
                self.folder.rmdir()  # Which works only if the job never began.

    @contextlib.contextmanager
    def replacement(self) -> Iterator[Path]:
        """The file to write. It takes the output's name unless that raises."""
        for stale in self.folder.glob("table-*.partial"):  # From an attempt that was killed.
            stale.unlink()
        partial = self.folder / f"table-{os.getpid()}.partial"
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            digest = _digest(partial)
            partial.replace(self.path)
            self._record.write_text(digest)
        finally:
            partial.unlink(missing_ok=True)
