"""A running `lockstep generate`, spoken to in JSON Lines."""

import collections
import contextlib
import json
import os
import select
import subprocess
import threading
import weakref
from collections.abc import Iterable, Iterator

from lockstep._command import Command
from lockstep._errors import LockstepError
from lockstep._log import EngineLog
from lockstep._requests import Record

Inbox = collections.deque[bytes]


def _stop(process: subprocess.Popen[bytes], awaited: collections.deque[Inbox]) -> None:
    if awaited:  # Nobody will read those results.
        process.terminate()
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
    """Holds a model loaded until close(). Any number of streams may share it, from any threads."""

    def __init__(self, command: Command, verbose: bool) -> None:
        self._process = command.start("--input", "-", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._requests, self._results = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._requests, False)  # Results must be read while requests are written.
        self.log = EngineLog(self._process.stderr, verbose)

        self._turn = threading.Lock()  # Over the pipes and what follows.
        self._unsent = bytearray()
        self._unfinished_result = bytearray()
        # For each unanswered request, oldest first: where its result goes. That keeps the results of a stream
        # that was given up from being taken for another's.
        self._awaited: collections.deque[Inbox] = collections.deque()
        self.close = weakref.finalize(self, _stop, self._process, self._awaited)

    def stream(self, lines: Iterable[bytes]) -> Iterator[Record]:
        """One result for each line, in order. A line is taken only when the engine has room for it."""
        inbox: Inbox = collections.deque()
        waiting_lines, unanswered, has_more = iter(lines), 0, True
        while has_more or unanswered:
            line = None
            if has_more and not self._unsent:
                line = next(waiting_lines, None)
                has_more = line is not None
            with self._turn:
                if not self.close.alive:
                    raise LockstepError("this pipeline is closed")
                try:
                    if line is not None:
                        self._unsent += line
                        self._awaited.append(inbox)
                        unanswered += 1
                    self._exchange(wait=not inbox and bool(self._unsent if has_more else unanswered))
                except BaseException:  # Ctrl-C too: it may come between reading a result and noting it.
                    self.close()
                    raise
            while inbox:
                unanswered -= 1
                yield json.loads(inbox.popleft())

    def _exchange(self, wait: bool) -> None:
        pipes = select.poll()
        pipes.register(self._results, select.POLLIN)
        if self._unsent:
            pipes.register(self._requests, select.POLLOUT)
        ready = dict(pipes.poll(None if wait else 0))
        if not self.close.alive:
            raise LockstepError("this pipeline is closed")
        if self._requests in ready:
            try:
                del self._unsent[: os.write(self._requests, self._unsent)]
            except BrokenPipeError:  # The other pipe is about to end too, and the log says why.
                self._unsent.clear()
        if self._results in ready:
            self._take_results(os.read(self._results, 1 << 20))

    def _take_results(self, data: bytes) -> None:
        if not data:
            raise self.log.failure(self._process.wait())
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._awaited.popleft().append(bytes(self._unfinished_result + end))
            self._unfinished_result.clear()
        self._unfinished_result += rest
