"""Checking, sharding, retrying and accounting for a long job."""

import gzip
import json
import os
import random
import shutil
import signal
import subprocess

import pyarrow
import pytest
from chat_models import error_in, make_tokenizer, template, user, write_model
from harness import (
    BUILD,
    FIXTURES,
    ROOT,
    environment,
    error_of,
    generate,
    has_driver,
    jsonl,
    parse_jsonl,
    run,
    script,
    summary_of,
)
from jobs import Job, wait_until

GPTJ = ["generate", "--model", FIXTURES / "gptj", "--device", "cpu", "--dtype", "fp32"]


def edit_lines(path, changes):
    lines = path.read_text().splitlines()
    path.write_text(
        "".join(
            json.dumps(changes[i]) + "\n" if i in changes else line + "\n" for i, line in enumerate(lines)
        )
    )


def summary_after(job, *flags, status=3):
    file = job.input.parent / "summary.json"
    done = run(
        "lockstep",
        *job.arguments,
        "--output",
        job.output,
        "--summary",
        file,
        *flags,
        ranks=job.ranks,
        status=status,
    )
    return json.loads(file.read_text()), done.stderr


def clean_run(job, *flags):
    return run(
        "lockstep", *job.arguments, *flags, "--output", "-", ranks=job.ranks, status=None
    ).stdout.encode()


def test_metadata_is_copied_as_it_is_written():
    metadata = '{"z": 123456789012345678901234567890, "a": [1.10, null, "null}"]}'
    lines = [
        f'{{"metadata": {metadata}, "custom_id": "null", "prompt": "a"}}',
        f'{{"prompt": "a", "n": 0, "metadata": {metadata}}}',
        f'{{"body": {{"prompt": "a", "metadata": {metadata}}}}}',
        f'{{"metadata": {metadata}, "body": {{"prompt": "a"}}}}',
        '{"prompt": "a", "metadata": [1]}',
    ]
    *kept, refused = run(
        "lockstep", *GPTJ, "--dp", 2, "--input", "-", stdin="\n".join(lines), ranks=2, status=3
    ).stdout.splitlines()
    assert all(metadata in line and json.loads(line)["metadata"] == json.loads(metadata) for line in kept)
    assert "metadata must be an object, found [1]" in refused


def test_truncation_keeps_the_last_tokens():
    prompt, common = list(range(200)), {"max_tokens": 8, "seed": 1, "echo": True}
    results = generate("gptj", [
        {"prompt": prompt, "truncate_prompt_tokens": 5, **common}, {"prompt": prompt[-5:], **common},
        {"prompt": prompt, **common}, {"prompt": prompt[-120:], **common},
        {"prompt": "the rank " * 9, "truncate_prompt_tokens": 1, **common},
        {"prompt": prompt, "truncate_prompt_tokens": 0},
    ], "--truncate-prompt-tokens", -1, status=3)  # fmt: skip
    for cut, short, kept in [(*results[:2], 5), (*results[2:4], 120)]:
        assert (cut["choices"], cut["usage"]) == (short["choices"], short["usage"])
        assert f"last {kept} of its 200 tokens" in cut["warning"] and "warning" not in short
    assert "rank the rank" not in results[4]["choices"][0]["text"]
    assert "must be -1, or a count of at least 1, found 0" in error_in(results[5])


def test_truncating_a_chat_needs_to_know_the_answers_room(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer(), template("turns"), positions=64)
    long, short = {"messages": [user("the rank " * 99)]}, {"messages": [user("a")]}
    open_ended, bounded, fitting = generate(
        model, [long, {**long, "max_tokens": 4}, short], "--truncate-prompt-tokens=-1", status=3
    )
    assert "truncating it needs max_tokens" in error_in(open_ended)
    assert bounded["usage"]["prompt_tokens"] == 60
    assert "warning" not in fitting


PACKERS = {"gz": gzip.compress, "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}


@pytest.mark.parametrize("kind", PACKERS)
def test_a_compressed_input_gives_the_same_results_or_says_what_is_wrong(tmp_path, kind):
    rng = random.Random(0)
    padding = rng.randbytes(400_000).hex()  # So that it takes several blocks, packed and unpacked.
    text = jsonl({"prompt": f"the {i}", "user": padding if i == 3 else ""} for i in range(9)).encode()
    (tmp_path / "in.jsonl").write_bytes(text)
    plain = run("lockstep", *GPTJ, "--input", tmp_path / "in.jsonl").stdout
    packed = PACKERS[kind](text[:99]) + PACKERS[kind](text[99:])  # As after `cat`.
    file = tmp_path / f"in.jsonl.{kind}"
    file.write_bytes(packed)
    assert run("lockstep", *GPTJ, "--input", file).stdout == plain
    for content, message in [(packed[:-3], "is cut short"), (b"", "is cut short"), (text, "is not valid")]:
        file.write_bytes(content)
        assert message in error_of("lockstep", *GPTJ, "--input", file)
    (tmp_path / "in.jsonl").write_bytes(packed)
    assert f"a name that ends in .{kind}" in error_of("lockstep", *GPTJ, "--input", tmp_path / "in.jsonl")
    (tmp_path / f"p.txt.{kind}").write_bytes(PACKERS[kind](b"the 0\n"))
    assert run("lockstep", *GPTJ, "--input", tmp_path / f"p.txt.{kind}").stdout == plain.split("\n")[0] + "\n"


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("reviews.CSV", "r.jsonl", "python -m lockstep.table"),
        ("r.tsv.gz", "r.jsonl", "python -m lockstep.table"),
        ("in.jsonl.xz", "r.jsonl", "expected a plain file, .gz or .zst"),
        ("in.jsonl", "r.parquet", "python -m lockstep.table"),
        ("in.jsonl", "r.jsonl.gz", "results are plain JSON Lines"),
    ],
)
def test_a_name_that_promises_another_format_is_refused_before_the_model(tmp_path, source, output, message):
    (tmp_path / source).write_text('{"prompt": "a"}')
    flags = ["--model", "./absent", "--input", source, "--output", output]
    assert message in error_of("lockstep", "generate", *flags, cwd=tmp_path, status=2)
    assert os.listdir(tmp_path) == [source]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dry_run_reports_what_the_job_would_without_weights(tmp_path, ranks):
    job = Job(tmp_path, 300, replaced={200: {"prompt": "a", "maxtokens": 1}, 201: {"prompt": [1] * 200}})
    results = parse_jsonl(job.unbroken().decode())
    model = shutil.copytree(FIXTURES / "gptj", tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    job.arguments[2] = model
    report = run(
        "lockstep",
        *job.arguments,
        "--dry-run",
        "--output",
        job.output,
        "--summary",
        tmp_path / "s",
        ranks=ranks,
        status=3,
    ).stdout
    assert report.splitlines()[:4] == [
        *(error_in(result) for result in results if "error" in result),
        "300 requests, 3 bad",
    ]
    assert (
        f"\n{sum(result['usage']['prompt_tokens'] for result in results if 'usage' in result)} prompt tokens"
        in report
    )
    assert "memory plan for rank 0: weights" in report
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "m"]
    assert "1 requests, 0 bad" in run("lockstep", *GPTJ, "--dry-run", "--prompt", "a").stdout


def test_the_log_and_the_summary_count_errors_by_kind_and_finish_reasons(tmp_path):
    requests = [{"prompt": [1] * (200 + i)} for i in range(7)] + [
        {"prompt": "a", "top_p": 2 + i} for i in range(2)
    ]
    requests += [
        {"prompt": "a", "n": 3, "ignore_eos": True},
        {"prompt": "a", "logit_bias": {"5": 100}, "stop_token_ids": [5]},
    ]
    requests += [{"prompt": "the rank", "max_tokens": 0, "prompt_logprobs": 0}]
    flags = ["--input", "-", "--summary", tmp_path / "s.json"]
    log = run("lockstep", *GPTJ, *flags, stdin=jsonl(requests), status=3).stderr
    assert log.count("a request failed at line") == 5
    assert "7 failed like line 1: prompt has 200 tokens" in log and "2 failed like line 8: top_p" in log
    assert "finish reasons: 1 stop, 3 length; 3 answer(s) were cut off" in log
    summary = json.loads((tmp_path / "s.json").read_text())
    assert [(kind["kind"], kind["count"]) for kind in summary["error_kinds"]] == [
        ("prompt has N tokens", 7),
        ("top_p must be from N to N", 2),
    ]
    assert summary["finish_reasons"] == {"stop": 1, "length": 3, "tool_calls": 0}


def test_a_scoring_job_has_a_rate(tmp_path):
    request = {"prompt": "the rank", "continuations": [" a"]}
    assert " 0 tokens/s" not in run("lockstep", *GPTJ, "--input", "-", stdin=jsonl([request])).stderr
    _, summary = summary_of(tmp_path, "gptj", [request])
    assert summary["total_tokens_per_s"] == pytest.approx(summary["prompt_tokens"] / summary["seconds"])


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, ["--dp", 2])])
def test_a_job_whose_first_hundred_requests_fail_stops_and_can_go_on(tmp_path, ranks, flags):
    job = Job(tmp_path, 3000, ranks=ranks, flags=flags, replaced=dict.fromkeys(range(100), {"text": "a"}))
    assert (
        'first 100 requests all failed, so the job has stopped; 100 failed like line 1: unknown field "text"'
        in job.refusal()
    )
    assert 100 <= job.output.read_text().count("\n") < 3000
    job.run("--resume")
    assert job.output.read_text().count("\n") == 3000
    job.run("--resume", "--retry-errors")  # They fail again, but the user has chosen to go on.
    assert job.output.read_text().count("\n") == 3000
    edit_lines(job.input, {99: {"prompt": "a"}})
    job.run("--overwrite")


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, ["--dp", 2])])
def test_retrying_runs_only_the_failed_lines_and_gives_a_clean_runs_bytes(tmp_path, ranks, flags):
    bad = {0: "no object", 50: {"prompt": [1] * 200}, 51: {"prompt": "a", "n": 0}, 199: {"prompt": [-1]}}
    job = Job(tmp_path, 200, ranks=ranks, flags=flags, replaced=bad)
    job.run()
    edit_lines(
        job.input,
        {0: {"custom_id": "new", "prompt": [1, 2], "max_tokens": 1}, 199: {"prompt": [3], "max_tokens": 1}},
    )
    assert "the input has changed" in job.refusal("--resume")
    summary, _ = summary_after(job, "--resume", "--retry-errors")
    assert (summary["resumed"], summary["errors"], summary["this_attempt"]["computed_tokens"]) == (195, 3, 3)
    assert job.output.read_bytes() == clean_run(job)

    edit_lines(job.input, dict.fromkeys((3, 51), {"prompt": "b"}))
    truncating = ["--truncate-prompt-tokens", -1]
    summary, _ = summary_after(job, "--resume", "--retry-errors", *truncating, status=0)
    assert (summary["resumed"], summary["attempts"]) == (197, 3)
    assert job.output.read_bytes() == clean_run(job, *truncating)
    assert not job.side_file.exists()


def test_retrying_refuses_any_other_change_and_loses_nothing(tmp_path):
    job = Job(tmp_path, 20)
    job.run()
    written, original = job.output.read_bytes(), job.input.read_text()
    lines = original.splitlines(keepends=True)
    for changed, flags, message in [
        ([*lines[:7], '{"prompt": "a"}\n', *lines[8:]], [], "line 8 of the input has changed or moved"),
        ([*lines[:3], *lines[4:]], [], "cannot resume"),
        ([*lines, lines[0]], [], "had 20 requests, and now has 21"),
        (lines, ["--seed", 1], "--seed has changed"),
        (lines, ["--truncate-prompt-tokens", 2], "--truncate-prompt-tokens has changed"),
    ]:
        job.input.write_text("".join(changed))
        assert message in job.refusal("--resume", "--retry-errors", *flags)
        assert job.output.read_bytes() == written
    os.remove(f"{job.output}.hashes")
    edit_lines(job.input, {3: {"prompt": "a"}})
    assert "which tells in which lines, is missing" in job.refusal("--resume", "--retry-errors")
    assert "needs --resume" in error_of("lockstep", *job.arguments, "--retry-errors", status=2)


def test_a_retry_that_is_killed_keeps_every_result(tmp_path):
    fine = {i: {"prompt": [i % 100], "max_tokens": 3} for i in range(300)}
    job = Job(tmp_path, 300, model="mamba", replaced={**fine, 3: {"prompt": [999]}}, logprobs=None)
    job.run()
    edit_lines(job.input, {3: {"prompt": [1], "max_tokens": 16_000_000, "ignore_eos": True}})
    process = job.start("--retry-errors")
    assert next(line for line in process.stderr if "resuming after 299 results" in line)
    process.kill()
    process.communicate()
    edit_lines(job.input, {3: fine[3]})
    summary, _ = summary_after(job, "--resume", "--retry-errors", status=0)
    assert summary["resumed"] == 299
    assert job.output.read_bytes() == clean_run(job)


def run_parts(job, count, *flags):
    parts = [job.input.parent / f"part-{index}.jsonl" for index in range(count)]
    for index, part in enumerate(parts):
        done = run(
            "lockstep", *job.arguments, "--shard", f"{index}/{count}", "--output", part, *flags, status=None
        )
        assert done.returncode in (0, 3), done.stderr
    return parts


@pytest.mark.parametrize(("requests", "count"), [(50, 3), (5, 7), (9, 1)])
def test_merged_shards_are_the_whole_jobs_bytes(tmp_path, requests, count):
    job = Job(tmp_path, requests)
    job.input.write_text(job.input.read_text().replace("\n", "\n\n", 2))
    run_parts(job, count)
    run("lockstep", "merge", job.output, *sorted(tmp_path.glob("part-*"), reverse=True), status=3)
    assert job.output.read_bytes() == job.unbroken()
    summary, log = summary_after(job, "--resume")
    assert (summary["requests"], summary["attempts"]) == (requests, count) and "no weights are loaded" in log


def test_a_line_can_be_corrected_before_merging_or_after(tmp_path):
    job = Job(tmp_path, 12)
    parts = run_parts(job, 2)
    run("lockstep", "merge", job.output, *parts, status=3)
    edit_lines(job.input, {3: {"prompt": "a"}})
    summary_after(job, "--resume", "--retry-errors", status=0)
    run_parts(job, 2, "--resume", "--retry-errors")
    assert run("lockstep", "merge", "-", *parts).stdout.encode() == job.output.read_bytes() == clean_run(job)


def test_merge_names_every_part_that_is_wrong_and_writes_nothing(tmp_path):
    job = Job(tmp_path, 40)
    parts = run_parts(job, 5)
    parts[1].write_bytes(parts[1].read_bytes()[:-5])
    run("lockstep", *job.arguments, "--shard", "4/5", "--seed", 1, "--output", parts[4], "--overwrite")
    message = error_of(
        "lockstep", "merge", job.output, parts[0], parts[0], parts[1], parts[3], parts[4], tmp_path / "absent"
    )
    for problem in [
        "are both part 0/5",
        "part-1.jsonl is unfinished, with 7 of its 8",
        "part 2/5 is missing",
        "--seed has changed",
        "absent is missing",
    ]:
        assert problem in message
    assert not job.output.exists()
    before = parts[0].read_bytes()
    assert "is itself a part" in error_of("lockstep", "merge", *parts, "--overwrite", status=2)
    assert "--shard has changed" in error_of(
        "lockstep", *job.arguments, "--shard", "1/5", "--output", parts[0], "--resume"
    )
    assert parts[0].read_bytes() == before


@pytest.mark.parametrize("shard", ["3/3", "1", "-1/2", "0/0", "a/b", "0/4097"])
def test_a_bad_shard_is_refused(shard):
    assert "expected I/N" in error_of("lockstep", *GPTJ, "--input", "-", f"--shard={shard}", status=2)


def test_the_summary_covers_all_attempts_and_a_finished_job_loads_nothing(tmp_path):
    job = Job(tmp_path, 20000, flags=["--summary", tmp_path / "summary.json"])
    process = job.start_and_wait_for_results()
    process.terminate()
    process.communicate()
    first = json.loads((tmp_path / "summary.json").read_text())
    job.arguments = [word for word in job.arguments if word not in ("--summary", tmp_path / "summary.json")]
    second, _ = summary_after(job, "--resume")
    results = [result for result in parse_jsonl(job.output.read_text()) if "usage" in result]
    for key in ("prompt_tokens", "completion_tokens"):
        assert second[key] == sum(result["usage"][key] for result in results) > second["this_attempt"][key]
    assert second["finish_reasons"]["length"] == sum(
        result["choices"][0]["finish_reason"] == "length" for result in results
    )
    assert second["attempts"] == 2
    assert 0 < second["steps"] - second["this_attempt"]["steps"] <= first["steps"]
    assert second["seconds"] > second["this_attempt"]["seconds"]
    version = run("lockstep", "--version").stdout.split()[1]
    setting = {
        "model": str(FIXTURES / "gptj"),
        "revision": None,
        "dtype": "fp32",
        "kv_dtype": "fp32",
        "version": version,
    }
    assert (
        second.items() >= {**setting, "quantization": "none", "layout": {"tp": 1, "pp": 1, "dp": 1}}.items()
    )

    third, log = summary_after(job, "--resume")
    assert "loaded gptj" not in log
    assert all(
        third[key] == second[key] for key in ("attempts", "steps", "seconds", "completion_tokens", "errors")
    )


def test_an_attempt_without_a_result_counts_too(tmp_path):
    endless = {"prompt": [1], "max_tokens": 16_000_000, "ignore_eos": True}
    job = Job(tmp_path, 4, model="mamba", replaced=dict.fromkeys(range(4), endless), logprobs=None)
    for attempts in (1, 2):
        process = job.start("--summary", tmp_path / "s.json", "--progress", "lines")
        assert next(line for line in process.stderr if "0/4 requests" in line)
        process.terminate()
        process.communicate()
        assert json.loads((tmp_path / "s.json").read_text())["attempts"] == attempts


def test_weights_that_change_under_their_old_size_and_date_are_noticed(tmp_path):
    job = Job(tmp_path, 5, model=shutil.copytree(FIXTURES / "gptj", tmp_path / "m"))
    job.run()
    weights = tmp_path / "m/model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the model has changed" in job.refusal("--resume")


def test_a_machine_without_a_gpu_is_not_told_to_install_a_driver():
    log = run("lockstep", "generate", "--model", FIXTURES / "gptj", "--prompt", "a").stderr
    assert "install" not in log
    assert has_driver() or "this machine has no NVIDIA GPU" in log


def test_bad_lines_are_no_abort_when_started_as_the_readme_shows(tmp_path):
    launcher = (ROOT / "README.md").read_text().split("Put `")[1].split("`")[0].split()
    job = Job(tmp_path, 9, flags=["--dp", 3])
    words = [
        *launcher,
        "--allow-run-as-root",
        "--oversubscribe",
        BUILD / "bin/lockstep",
        *job.arguments,
        "--output",
        job.output,
    ]
    done = subprocess.run(
        list(map(str, words)), env=environment(), capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 3
    assert (
        done.stderr.splitlines()[-1].startswith("lockstep: done") and "abort" not in done.stderr + done.stdout
    )


def start_slurm_script(job, tmp_path, *flags, **variables):
    """With one rank, and an scontrol that only takes notes. scripts/check-slurm.sh runs it on Slurm."""
    script(tmp_path / "scontrol", f'echo "$@" > {tmp_path}/asked')
    script(tmp_path / "mpirun", f'exec {shutil.which("mpirun")} -n 1 "$@"')
    env = {
        "PATH": f"{tmp_path}:{BUILD / 'bin'}:{os.environ['PATH']}",
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_JOB_ID": 77,
        **variables,
    }
    words = [
        "bash",
        ROOT / "examples/job.slurm",
        job.arguments[2],
        job.input,
        job.output,
        "--device=cpu",
        "--dtype=fp32",
        *flags,
    ]
    return subprocess.Popen(words, env=environment(env), stderr=subprocess.PIPE, text=True)


def test_the_slurm_script_runs_a_shard_and_counts_error_records_as_done(tmp_path):
    job = Job(tmp_path, 10, logprobs=None)
    process = start_slurm_script(
        job, tmp_path, "--dp", "1", SLURM_ARRAY_TASK_ID=1, SLURM_ARRAY_TASK_COUNT=1, SHARDS=2
    )
    assert process.wait() == 0, process.stderr.read()
    assert (tmp_path / "out.jsonl.part-1").read_bytes().splitlines() == job.unbroken().splitlines()[1::2]


def test_the_slurm_script_saves_and_then_requeues_itself(tmp_path):
    job = Job(
        tmp_path,
        5,
        model="mamba",
        replaced={4: {"prompt": [1], "max_tokens": 16_000_000, "ignore_eos": True}},
    )
    process = wait_until(job.size, start_slurm_script(job, tmp_path))
    process.send_signal(signal.SIGUSR1)
    assert "results are saved" in process.communicate(timeout=30)[1]
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
