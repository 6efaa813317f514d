"""Jobs that are cut short: by kills, signals, stalls and a full disk."""

import fcntl
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import pytest
from checkpoint_files import copy_of, join_safetensors, split_safetensors
from harness import FIXTURES, command, environment, error_of, generate, parse_jsonl, run, unnumbered
from jobs import KILLS, Job, ranks_of


def test_kills_at_random_moments_lose_and_repeat_nothing(tmp_path):
    rng = random.Random(2)
    job = Job(tmp_path, 4000, ranks=2, flags=["--max-batch", 8])
    whole = job.unbroken()
    for kill in range(KILLS):
        # Ranks work on for a second after mpirun dies, so a job may end; then the next kill is of a new one.
        if job.size() > len(whole) * 0.7:
            job.run("--resume")
            assert job.output.read_bytes() == whole
            job.output.unlink()
        if kill % 5 == 4:
            process = job.start()
            time.sleep(rng.uniform(0, 0.3))
            victim = process.pid
        else:
            process = job.start_and_wait_for_results()
            victim = [*ranks_of(process), process.pid][kill % 3]
            time.sleep(rng.uniform(0, 0.03))
        os.kill(victim, signal.SIGKILL)
        process.communicate(timeout=30)
        assert process.returncode not in (0, 3)
        if job.size() > 0:
            with job.output.open("rb") as output:
                fcntl.flock(output, fcntl.LOCK_EX)
                assert whole.startswith(output.read())
    job.run("--resume")
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    "tail", [b"", b'{"custom_id": "7", "cho', b"\0" * 40 + b"}\n"], ids=["clean", "torn", "zeros"]
)
def test_resume_drops_what_is_not_a_whole_line(tmp_path, tail):
    job = Job(tmp_path, 20, model="mamba")
    job.run()
    whole = job.output.read_bytes()
    job.output.write_bytes(b"".join(whole.splitlines(keepends=True)[:7]) + tail)
    assert "20 requests (7 resumed), 1 errors" in job.run("--resume", "--max-batch", 3).stderr
    assert job.output.read_bytes() == whole
    job.run("--resume")
    assert job.output.read_bytes() == whole


def test_a_full_disk_is_named_and_the_job_resumes(tmp_path):
    job = Job(tmp_path, 200)
    process = job.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)))
    assert f"error: cannot write {job.output}" in process.communicate(timeout=60)[1]
    assert (process.returncode, job.size()) == (1, 10_000)
    job.run("--resume")
    assert job.output.read_bytes() == job.unbroken()
    assert "No space left on device" in error_of("lockstep", *job.arguments, "--output", "/dev/full")


def test_an_output_is_replaced_only_when_asked_and_only_by_a_job_that_starts(tmp_path):
    job = Job(tmp_path, 5)
    job.output.write_text("precious\n")
    assert "--overwrite" in job.refusal()
    assert "out.jsonl.resume" in job.refusal("--resume")
    assert "does not fit" in job.refusal("--overwrite", "--memory-limit", 1)
    assert "the same file" in error_of(
        "lockstep", *job.arguments, "--output", job.input, "--overwrite", status=2
    )
    assert job.output.read_text() == "precious\n"
    job.run("--overwrite")
    assert job.output.read_bytes() == job.unbroken()


def test_resume_refuses_a_changed_job(tmp_path):
    job = Job(tmp_path, 5)
    job.run()
    results = job.output.read_bytes()
    assert "--max-tokens has changed. It was not set, and is now 5" in job.refusal(
        "--resume", "--max-tokens", 5
    )
    assert "--seed has changed" in job.refusal("--resume", "--seed", 1)
    assert "--quantize has changed" in job.refusal("--resume", "--quantize", "int8")
    assert "tensor ranks has changed" in Job(tmp_path, 5, ranks=2).refusal("--resume")
    assert "the model has changed" in Job(tmp_path, 5, model="mamba").refusal("--resume")
    assert "the input has changed" in Job(tmp_path, 6).refusal("--resume")
    assert job.output.read_bytes() == results

    job = Job(tmp_path, 5)
    job.output.write_bytes(results.split(b"\n", 1)[1])
    assert (
        'line 1 should answer custom_id "0" of the input\'s line 1, but is {"custom_id": "1"'
        in job.refusal("--resume")
    )


def test_resume_refuses_a_model_with_one_other_weight(tmp_path):
    job = Job(tmp_path, 5, model=shutil.copytree(FIXTURES / "gptj", tmp_path / "model"))
    job.run()
    weights = bytearray((tmp_path / "model" / "model.safetensors").read_bytes())
    weights[len(weights) // 8 * 4] ^= 1
    (tmp_path / "model" / "model.safetensors").write_bytes(weights)
    assert "the model has changed" in job.refusal("--resume")


def test_resume_sees_a_changed_weight_in_a_model_of_any_size(tmp_path):
    """The weights lie where evenly spaced samples of this sparse gigabyte would miss most of them."""
    path = copy_of("gptj", tmp_path) / "model.safetensors"
    header, data = split_safetensors(path)
    header["spare"] = {"dtype": "U8", "shape": [2**30], "data_offsets": [len(data), len(data) + 2**30]}
    join_safetensors(path, header, data)
    middle = path.stat().st_size - len(data) // 2
    os.truncate(path, path.stat().st_size + 2**30)
    job = Job(tmp_path, 5, model=path.parent)
    job.run()
    with path.open("r+b") as weights:
        weights.seek(middle)
        weights.write(b"\x12\x34")
    assert "the model has changed" in job.refusal("--resume")


def finish_stored_job(tmp_path, sample, requests, *flags, status=0):
    """The results, after checking that the lines which were whole are untouched."""
    folder = copy_of(sample, tmp_path)
    kept = (folder / "results.jsonl").read_text().rsplit("\n", 1)[0]
    arguments = ["generate", "--model", FIXTURES / "gptj", "--device", "cpu", "--input", requests, *flags]
    for _ in range(2):  # The second time, the state is of today's version.
        run("lockstep", *arguments, "--output", "results.jsonl", "--resume", cwd=folder, status=status)
    assert (folder / "results.jsonl").read_text().startswith(kept)
    return parse_jsonl((folder / "results.jsonl").read_text())


def test_a_job_stored_in_version_1_resumes(tmp_path):
    results = finish_stored_job(tmp_path, "resume-v1", "requests.jsonl", "--dtype", "fp32", "--max-tokens", 4)
    assert [result["custom_id"] for result in results] == ["a", "b", "c"]


def test_one_that_began_in_that_versions_int4_is_told_of_the_change(tmp_path):
    folder = copy_of("resume-v1", tmp_path)
    state = folder / "results.jsonl.resume"
    state.write_text(state.read_text().replace('"--quantize": "none"', '"--quantize": "int4"'))
    arguments = ["--model", FIXTURES / "gptj", "--device", "cpu", "--max-tokens", 4, "--quantize", "int4"]
    files = ["--input", "requests.jsonl", "--output", "results.jsonl", "--resume"]
    assert "an earlier release's int4" in run("lockstep", "generate", *arguments, *files, cwd=folder).stderr


def test_it_keeps_that_versions_default_types_and_line_ends(tmp_path):
    results = finish_stored_job(tmp_path, "resume-v1-defaults", "prompts.txt", "--logprobs", 0)
    requests = [{"prompt": prompt, "logprobs": 0} for prompt in ("the rank", "a", "b", "the", "c")]
    began_with = generate("gptj", requests, "--kv-dtype", "fp16", dtype="bf16")
    assert unnumbered(results[2:]) == unnumbered(began_with[2:])
    assert unnumbered(results[2:]) != unnumbered(generate("gptj", requests, dtype="auto")[2:])


def test_a_job_stored_in_version_2_resumes_with_its_side_file_and_its_stamp(tmp_path):
    waiting = [
        line.split(" ", 3)[3]
        for line in (FIXTURES / "resume-v2/results.jsonl.pending").read_text().splitlines()
    ]
    results = finish_stored_job(
        tmp_path, "resume-v2", "requests.jsonl", "--summary", "summary.json", status=3
    )
    assert [result["custom_id"] for result in results] == ["first", "slow", "waits", "bad"]
    assert results[2:] == list(map(json.loads, waiting))
    bodies = [result["response"]["body"] for result in results[:3]]
    assert len({(body["created"], body["model"]) for body in bodies}) == 1


def test_a_locked_output_is_left_alone(tmp_path):
    job = Job(tmp_path, 5)
    job.output.write_text("in use\n")
    with job.output.open() as output:
        fcntl.flock(output, fcntl.LOCK_EX)
        assert "another job is writing it" in job.refusal("--overwrite")
    assert job.output.read_text() == "in use\n"


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGTERM)])
def test_a_signal_saves_whole_lines_and_says_how_to_go_on(tmp_path, ranks, number):
    job = Job(tmp_path, 100_000, ranks=ranks)
    process = job.start_and_wait_for_results()
    process.send_signal(number)
    log = process.communicate(timeout=30)[1]
    assert process.returncode == 4 if ranks == 1 else process.returncode not in (0, 3)
    waiting = job.side_file.read_text().splitlines() if job.side_file.exists() else []
    saved = len(
        {*range(len(parse_jsonl(job.output.read_text()))), *(int(line.split()[1]) for line in waiting)}
    )
    assert f"{saved} results are saved; run again with --resume" in log


@pytest.mark.parametrize(
    ("flags", "awaited"), [([], "rank 1"), (["--pp", 2], "rank 1"), (["--dp", 2], "replica 1")]
)
def test_a_stalled_rank_ends_the_job_and_is_named(tmp_path, flags, awaited):
    job = Job(tmp_path, 100_000, ranks=2, flags=flags)
    process = job.start_and_wait_for_results("--watchdog", 3)
    os.kill(ranks_of(process)[1], signal.SIGSTOP)
    log = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "the job has stalled" in log
    assert awaited in log.split("stalled")[1]


def test_waiting_for_input_is_no_stall():
    arguments = [
        "generate",
        "--model",
        FIXTURES / "gptj",
        "--device",
        "cpu",
        "--input",
        "-",
        "--watchdog",
        1.5,
        "--dp",
        2,
    ]
    with subprocess.Popen(
        command("lockstep", *arguments, ranks=4),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment(),
    ) as process:
        process.stdin.write(b'{"prompt": [5]}\n')
        process.stdin.flush()
        process.stdout.readline()
        time.sleep(5.5)
        assert b"choices" in process.communicate(b'{"prompt": [5]}\n', timeout=30)[0]
    assert process.returncode == 0


@pytest.mark.parametrize(("style", "shown"), [("bar", "] "), ("lines", "lockstep: ")])
def test_progress_shows_the_rate_and_the_time_left(tmp_path, style, shown):
    with Job(tmp_path, 100_000, flags=["--max-batch", 1]).start("--progress", style) as process:
        line = next(line for line in process.stderr if " left" in line)
        process.kill()
    assert re.search(re.escape(shown) + r"\d+/100000 requests, \d+ tokens/s, .* left", line)


def test_no_file_of_a_job_is_written_over_another(tmp_path):
    job = Job(tmp_path, 5)
    requests = job.input.read_bytes()
    for flags in (["--summary", job.input], ["--output", job.output, "--summary", f"{tmp_path}/./out.jsonl"]):
        assert "the same file" in error_of("lockstep", *job.arguments, *flags, status=2)
    assert "cannot open" in job.refusal("--summary", tmp_path / "absent" / "summary.json")
    with job.input.open() as redirected:
        arguments = [
            "generate",
            "--model",
            FIXTURES / "gptj",
            "--input",
            "-",
            "--output",
            job.input,
            "--overwrite",
        ]
        assert subprocess.run(command("lockstep", *arguments), stdin=redirected).returncode == 2
    assert job.input.read_bytes() == requests
    assert not job.output.exists()


def test_an_output_removed_while_waiting_for_its_lock_is_made_again(tmp_path):
    job = Job(tmp_path, 5)
    with job.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = job.start()
        while (
            str(job.output)
            not in subprocess.run(
                ["ls", "-l", f"/proc/{process.pid}/fd"], capture_output=True, text=True
            ).stdout
        ):
            time.sleep(0.05)
        job.output.unlink()
    process.communicate(timeout=30)
    assert job.output.read_bytes() == job.unbroken()


def test_resume_refuses_a_tokenizer_with_other_merges(tmp_path):
    job = Job(tmp_path, 5, model=shutil.copytree(FIXTURES / "gptj", tmp_path / "model"))
    job.run()
    tokenizer = json.loads((tmp_path / "model" / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "the tokenizer has changed" in job.refusal("--resume")
