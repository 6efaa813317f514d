"""Finished results are safe in any order, and a job that says "done" is."""

import fcntl
import json
import os
import random
import signal
import subprocess
import termios
import time

import pytest
from harness import command, environment, error_of
from jobs import KILLS, Job, wait_until

ENDLESS = {"prompt": [1], "max_tokens": 16_000_000, "ignore_eos": True}


def slow(tokens):
    return {"prompt": [1], "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}


def mamba_job(folder, count, slow_requests, **options):
    """The fixture has 101 tokens, so most of a Job's random requests would be refused."""
    rng = random.Random(3)
    requests = {i: {"prompt": [rng.randrange(101)], "max_tokens": rng.randint(1, 9)} for i in range(4, count)}
    return Job(folder, count, model="mamba", replaced={**requests, **slow_requests}, **options)


def waiting_positions(job):
    try:
        return {int(line.split()[1]) for line in job.side_file.read_bytes().split(b"\n")[:-1]}
    except FileNotFoundError:
        return set()


def stop(process):
    process.terminate()
    return process.communicate(timeout=30)[1]


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, ["--dp", 2])])
def test_an_endless_request_holds_back_neither_reading_nor_saving_nor_progress(tmp_path, ranks, flags):
    summary = tmp_path / "summary.json"
    job = mamba_job(
        tmp_path,
        3001,
        {0: ENDLESS},
        ranks=ranks,
        flags=[*flags, "--max-batch", 4, "--summary", summary],
        logprobs=None,
    )
    process = wait_until(lambda: len(waiting_positions(job)) == 3000, job.start("--progress", "lines"))
    assert next(line for line in process.stderr if "3000/3001 requests" in line)
    assert "3000 results are saved" in stop(process)
    assert process.returncode == 4 or ranks > 1  # mpirun has a status of its own for a signal that it got.
    assert job.size() == 0
    counts = json.loads(summary.read_text())
    assert (counts["finished"], counts["requests"], counts["resumed"]) == (False, 3000, 0)

    assert "out.jsonl.pending exists" in job.refusal()
    process = job.start("--progress", "lines")
    assert next(line for line in process.stderr if "3000/3001 requests" in line)
    stop(process)
    counts = json.loads(summary.read_text())
    assert (counts["requests"], counts["resumed"]) == (3000, 3000)
    assert counts["this_attempt"]["completion_tokens"] == 0


def test_memory_does_not_grow_with_the_results_that_wait(tmp_path):
    def peak_with(count):
        folder = tmp_path / str(count)
        folder.mkdir()
        large = {"prompt": [5] * 30, "max_tokens": 0, "echo": True, "logprobs": 20}
        requests = {0: ENDLESS, **dict.fromkeys(range(4, count), large)}
        job = Job(folder, count, model="mamba", replaced=requests, logprobs=None)
        process = job.start("--summary", folder / "summary.json", "--progress", "lines")
        next(line for line in process.stderr if f"{count - 1}/{count} requests" in line)
        stop(process)
        return json.loads((folder / "summary.json").read_text())[
            "peak_memory_bytes"
        ], job.side_file.stat().st_size

    (small_peak, small_size), (large_peak, large_size) = peak_with(1000), peak_with(5000)
    assert large_size - small_size > 60e6
    assert large_peak - small_peak < 15e6


def damage(path, rng):
    content = bytearray(path.read_bytes())
    place = rng.randrange(len(content) + 1)
    content[place:] = rng.choice([b"", b"\0" * 100, b"7" + content[place + 1 :], content[place:] + content])
    path.write_bytes(content)


def test_kills_and_a_torn_side_file_lose_and_repeat_nothing(tmp_path):
    rng = random.Random(4)
    job = mamba_job(
        tmp_path, 9000, dict.fromkeys(range(0, 9000, 1500), slow(4000)), logprobs=20, flags=["--max-batch", 8]
    )
    whole = job.unbroken()
    damaged = 0
    for _ in range(KILLS):
        before = job.side_file.stat().st_size if job.side_file.exists() else -1
        process = job.start()
        while process.poll() is None and not (
            waiting_positions(job) and job.side_file.stat().st_size != before
        ):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate(timeout=30)
        assert whole.startswith(job.output.read_bytes())
        if job.side_file.exists():
            damage(job.side_file, rng)
            damaged += 1
    assert damaged > 0
    job.run("--resume")
    assert job.output.read_bytes() == whole
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".hashes", ".jsonl", ".jsonl", ".resume"]


def test_another_job_never_takes_over_a_side_file(tmp_path):
    job = mamba_job(tmp_path, 10, {0: ENDLESS}, logprobs=None)
    stop(wait_until(lambda: len(waiting_positions(job)) == 9, job.start()))
    other = mamba_job(tmp_path, 10, {5: {"prompt": [7]}}, logprobs=None)
    assert "the input has changed" in other.refusal("--resume")
    other.run("--overwrite")
    assert (other.output.read_bytes(), other.side_file.exists()) == (other.unbroken(), False)


def test_a_side_file_that_is_removed_during_the_job_comes_back(tmp_path):
    job = mamba_job(tmp_path, 10, {0: ENDLESS}, logprobs=None)
    process = wait_until(lambda: len(waiting_positions(job)) == 9, job.start())
    job.side_file.unlink()
    stop(process)
    assert waiting_positions(job) == set(range(1, 10))


def disturbed(job, disturb):
    """The log of a job that was held still while `disturb` ran."""
    process = job.start_and_wait_for_results()
    process.send_signal(signal.SIGSTOP)
    disturb()
    process.send_signal(signal.SIGCONT)
    log = process.communicate(timeout=120)[1]
    assert (process.returncode, "done" in log) == (1, False), log
    return log


def save_as_an_editor(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda path, content: path.write_bytes(content.replace(b"1", b"2")),
        lambda path, content: path.write_bytes(content[: len(content) // 2]),
        lambda path, _: path.write_bytes(b""),
        lambda path, content: path.write_bytes(content + b'{"prompt": [1]}\n'),
        lambda path, content: path.write_bytes(content.replace(b"1", b"2", 1)),
        lambda path, content: save_as_an_editor(path, content[1:]),
    ],
    ids=["rewritten", "cut", "emptied", "added-to", "changed-where-it-was-read", "replaced"],
)
def test_an_input_that_changes_fails_the_job_and_gets_no_false_result(tmp_path, change):
    brief = {i: {"prompt": [i % 300, 1], "max_tokens": 2, "user": "u" * 100} for i in range(4, 8000)}
    job = Job(tmp_path, 8000, replaced=brief, flags=["--max-batch", 2])
    whole, content = job.unbroken(), job.input.read_bytes()
    assert "in.jsonl changed while the job ran" in disturbed(job, lambda: change(job.input, content))
    assert whole.startswith(job.output.read_bytes())
    job.input.write_bytes(content)
    job.run("--resume")
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda path: path.unlink(), "was removed, moved or replaced"),
        (lambda path: save_as_an_editor(path, path.read_bytes()), "was removed, moved or replaced"),
        (lambda path: path.write_bytes(b""), "was changed by another program"),
    ],
    ids=["deleted", "replaced", "emptied"],
)
def test_an_output_that_changes_fails_the_job(tmp_path, change, reason):
    job = Job(tmp_path, 3000)
    assert f"out.jsonl {reason}" in disturbed(job, lambda: change(job.output))


def test_a_launched_job_needs_its_output_named(tmp_path):
    job = Job(tmp_path, 5, ranks=2)
    assert "give --output FILE" in error_of("lockstep", *job.arguments, ranks=2, status=2)
    assert len(job.unbroken().splitlines()) == 5


def test_a_summary_replaces_only_an_earlier_summary(tmp_path):
    job = Job(tmp_path, 5)
    job.run("--summary", tmp_path / "summary.json")
    job.run("--summary", tmp_path / "summary.json", "--overwrite")
    assert json.loads((tmp_path / "summary.json").read_text())["finished"]
    results = job.output.read_bytes()
    for content in (results, results.split(b"\n")[0]):
        job.output.write_bytes(content)
        assert "is not an earlier summary" in error_of("lockstep", *job.arguments, "--summary", job.output)
        assert job.output.read_bytes() == content


def test_a_full_pipe_that_does_not_block_is_waited_for(tmp_path):
    job = Job(tmp_path, 500)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    room = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    process = subprocess.Popen(
        command("lockstep", *job.arguments), stdout=writer, stderr=subprocess.PIPE, env=environment()
    )
    os.close(writer)
    wait_until(
        lambda: int.from_bytes(fcntl.ioctl(reader, termios.FIONREAD, bytes(4)), "little") > room / 2, process
    )
    time.sleep(0.5)
    with open(reader, "rb") as results:
        assert results.read() == job.unbroken()
    process.communicate(timeout=30)
    assert process.returncode == 3


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, ["--dp", 2])])
def test_one_slow_sample_does_not_hold_the_places_of_its_whole_line(tmp_path, ranks, flags):
    # After a 7 the favourite is banned, and the next best ends the output. So only the last prompt goes on.
    prompts = [[7]] * 39 + [[8]]
    forced = {"logit_bias": {"5": 100, "6": 50}, "stop_token_ids": [6], "bad_words": [[7, 5]]}
    straggler = {**ENDLESS, "max_tokens": 800_000, "prompt": prompts, **forced}
    job = mamba_job(
        tmp_path,
        50,
        {0: straggler, 1: straggler},
        ranks=ranks,
        flags=[*flags, "--max-batch", 4],
        logprobs=None,
    )
    stop(wait_until(lambda: len(waiting_positions(job)) == 48, job.start()))
    assert job.size() == 0


def test_a_slow_reader_of_the_last_results_is_no_stall(tmp_path):
    job = mamba_job(tmp_path, 5, {4: slow(3000)}, ranks=2)
    os.mkfifo(job.output)
    arguments = command("lockstep", *job.arguments, "--output", job.output, "--watchdog", 1.5, ranks=2)
    with subprocess.Popen(arguments, env=environment()) as process, job.output.open("rb") as results:
        start = b"".join(results.readline() for _ in range(4)) + results.read(1)
        time.sleep(5.5)
        assert start + results.read() == job.unbroken()
    assert process.returncode == 3


def test_a_summary_never_replaces_redirected_results(tmp_path):
    job = Job(tmp_path, 5)
    with job.output.open("w") as output:
        arguments = command("lockstep", *job.arguments, "--summary", job.output)
        assert subprocess.run(arguments, stdout=output, env=environment()).returncode == 2


def test_a_job_that_fails_leaves_no_earlier_success_in_its_summary(tmp_path):
    job = Job(tmp_path, 5, flags=["--summary", tmp_path / "summary.json"])
    job.run()
    assert "does not fit" in job.refusal("--overwrite", "--memory-limit", 1)
    assert (tmp_path / "summary.json").read_text() == ""
