"""The engine's standard error."""

import collections
import os
import re
import select
import sys
import threading
from collections.abc import Callable
from typing import IO

from lockstep._errors import LockstepError

WARNING = re.compile(r"lockstep: (?:\[rank \d+\] )?warning: (?!a request failed at )(.*)")
ERROR = re.compile(r"^lockstep: (?:\[rank \d+\] )?error: ", re.MULTILINE)
BAR = re.compile(rb"\x1b\[K[^\r\n]*? (\d+)/(\d+) requests[^\r\n]*\r|\r\x1b\[K")  # A frame, or its erasure.


class EngineLog:
    """Reads the stream as it comes, so that the engine never waits for a full pipe.

    `reword` changes each line. `on_progress` gets the finished and all requests from the engine's own bar.
    """

    def __init__(
        self,
        stream: IO[bytes],
        verbose: bool,
        reword: Callable[[str], str] = str,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._reword = reword
        self._on_progress = on_progress
        self._stream = stream
        self._verbose = verbose
        self._reading = threading.Lock()
        self._unfinished_line = b""
        self._last_lines: collections.deque[str] = collections.deque(maxlen=50)
        self._warnings: list[str] = []
        os.set_blocking(stream.fileno(), False)
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def take_warnings(self) -> list[str]:
        """Those written since the last call."""
        with self._reading:
            self._read_waiting()  # The other thread may not have had its turn yet.
            taken, self._warnings = self._warnings, []
        return taken

    def failure(self, status: int) -> LockstepError:
        """Why an engine has ended."""
        self._follower.join(timeout=5)
        with self._reading:
            log = "\n".join(self._last_lines).strip()
        _, *message = ERROR.split(log, maxsplit=1)
        error = LockstepError(message[0] if message else f"the engine ended with status {status}:\n{log}")
        error.exit_status = status if status in (2, 4) else 1
        return error

    def _follow(self) -> None:
        arrivals = select.poll()
        arrivals.register(self._stream, select.POLLIN)
        while not self._stream.closed:
            arrivals.poll(1000)  # With a limit, since take_warnings() may close the stream meanwhile.
            with self._reading:
                self._read_waiting()

    def _read_waiting(self) -> None:
        while not self._stream.closed:
            try:
                data = os.read(self._stream.fileno(), 1 << 16)
            except BlockingIOError:
                return
            if not data:
                self._stream.close()
                data = b"\n" if self._unfinished_line else b""
            *lines, self._unfinished_line = BAR.sub(self._take_frame, self._unfinished_line + data).split(
                b"\n"
            )
            for line in lines:
                self._keep(self._reword(line.decode(errors="replace")))

    def _take_frame(self, frame: re.Match[bytes]) -> bytes:
        if frame[1]:
            self._on_progress(int(frame[1]), int(frame[2]))
        return b""

    def _keep(self, line: str) -> None:
        self._last_lines.append(line)
        if self._verbose and not ERROR.match(line):  # That becomes an exception.
            print(line, file=sys.stderr)
        if warning := WARNING.match(line):
            self._warnings.append(warning[1])
