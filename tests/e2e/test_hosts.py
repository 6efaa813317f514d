"""A job across two hosts: network namespaces of this machine, joined by one link and to nothing else."""

import contextlib
import os
import random
import signal
import subprocess
import time

import pytest
from harness import BUILD, FIXTURES, jsonl, run

# Stands in for ssh. The second host gets its own name, and cannot see the job's folder.
AGENT = """#!/bin/sh
shift
exec ip netns exec {namespace} unshare --uts --mount sh -c "hostname second; mount -t tmpfs none {hidden}; $*"
"""
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Hosts:
    def __init__(self, folder):
        self.names = [f"lockstep-{os.getpid()}-{side}" for side in "ab"]
        self.job = folder / "job"
        self.job.mkdir()
        self.agent = folder / "agent"
        self.agent.write_text(AGENT.format(namespace=self.names[1], hidden=self.job))
        self.agent.chmod(0o755)

    def connect(self):
        ip(
            "-n",
            self.names[0],
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "name",
            "wire",
            "netns",
            self.names[1],
        )
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")

    def start(self, slots, *arguments):
        mpirun = [
            "mpirun",
            "-q",
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
            "--map-by",
            "node",
            "--mca",
            "plm_rsh_agent",
            self.agent,
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,vader,tcp",
            "--mca",
            "rtc",
            "^hwloc",
            "--host",
            ",".join(f"{address}:{slots}" for address in ADDRESSES),
            "-n",
            2 * slots,
        ]
        words = ["ip", "netns", "exec", self.names[0], *mpirun, BUILD / "bin" / "lockstep", *arguments]
        return subprocess.Popen(
            [str(word) for word in words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd="/",
        )

    def run(self, slots, *arguments):
        process = self.start(slots, *arguments)
        output, log = process.communicate(timeout=120)
        assert process.returncode == 0, log
        return output, log

    def kill_all(self, name):
        for pid in subprocess.run(
            ["ip", "netns", "pids", name], capture_output=True, text=True
        ).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@pytest.fixture
def hosts(tmp_path):
    made = Hosts(tmp_path)
    try:
        for name in made.names:
            for step in (["netns", "add", name], ["-n", name, "link"]):
                if subprocess.run(["ip", *step], capture_output=True).returncode != 0:
                    pytest.skip("network namespaces need root, outside a plain chroot")
        made.connect()
        yield made
    finally:
        for name in made.names:
            made.kill_all(name)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def job_arguments(hosts, count):
    rng = random.Random(1)
    (hosts.job / "in.jsonl").write_text(
        jsonl({"prompt": rng.choices(range(301), k=9), "logprobs": 0} for _ in range(count))
    )
    model = ["--model", FIXTURES / "gptj", "--device", "cpu", "--dtype", "fp32", "--threads", 1]
    return ["generate", *model, "--input", hosts.job / "in.jsonl"]


def test_tensor_groups_stay_on_one_host_however_ranks_are_mapped(hosts):
    report, _ = hosts.run(2, "doctor", "--device", "cpu", "--pp", 2)
    assert "rank 1 on second: replica 0, stage 1, tensor rank 0" in report
    assert "rank 3 on second: replica 0, stage 1, tensor rank 1" in report


@pytest.mark.parametrize(("slots", "flags"), [(2, ["--pp", 2]), (2, ["--dp", 2]), (1, ["--tp", 2])])
def test_two_hosts_give_the_same_bytes_as_one(hosts, slots, flags):
    arguments = [*job_arguments(hosts, 40), "--output", "-"]
    output, log = hosts.run(slots, *arguments, *flags)
    assert output == run("lockstep", *arguments, ranks=2).stdout
    assert ("spans hosts" in log) == ("--tp" in flags)


@pytest.mark.parametrize("flags", [["--pp", 2], ["--dp", 2]])
def test_a_host_cut_off_ends_the_job_which_then_resumes(hosts, flags):
    plain = job_arguments(hosts, 4000)
    output = hosts.job / "out.jsonl"
    arguments = [*plain, *flags, "--max-batch", 4, "--output", output, "--resume"]
    process = hosts.start(1, *arguments, "--watchdog", 3)
    while not output.exists() or output.stat().st_size == 0:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    ip("-n", hosts.names[1], "link", "set", "wire", "down")
    assert any("error: the job has stalled" in line for line in process.stderr)
    for name in hosts.names:
        hosts.kill_all(name)
    process.communicate(timeout=30)

    ip("-n", hosts.names[1], "link", "set", "wire", "up")
    assert "resuming after" in hosts.run(1, *arguments)[1]
    assert output.read_text() == run("lockstep", *plain).stdout
