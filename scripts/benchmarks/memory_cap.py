"""Runs a command under a cap on the resident memory of all its processes together. Linux only."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.2


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark, so a peak between two polls counts too. 0 once the process ends."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


def run_capped(command: list[str], cap_bytes: float, log: Path) -> int:
    """Returns the sum of the processes' peaks. Ends them, and raises, if that passes the cap."""
    peak = 0
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(peak_bytes(process.pid) for process in family))
            if peak > cap_bytes:
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                raise RuntimeError(f"it took {peak / 1e9:.2f} GB, over the cap of {cap_bytes / 1e9:g} GB")
            time.sleep(POLL_SECONDS)
    if child.returncode != 0:
        raise RuntimeError(f"it ended with status {child.returncode}:\n{log.read_text()[-2000:]}")
    return peak
