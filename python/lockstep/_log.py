"""The engine's standard error."""

import collections
import os
import re
import select
import sys
import threading
from typing import IO

WARNING = re.compile(r"lockstep: (?:\[rank \d+\] )?warning: (.*)")


class EngineLog:
    """Reads the stream as it comes, so that the engine never waits for a full pipe."""

    def __init__(self, stream: IO[bytes], verbose: bool) -> None:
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

    def ending(self) -> str:
        """The last lines of an engine that has ended."""
        self._follower.join(timeout=5)
        with self._reading:
            return "\n".join(self._last_lines).strip()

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
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            for line in lines:
                self._keep(line.decode(errors="replace"))

    def _keep(self, line: str) -> None:
        self._last_lines.append(line)
        if self._verbose:
            print(line, file=sys.stderr)
        if warning := WARNING.match(line):
            self._warnings.append(warning[1])
