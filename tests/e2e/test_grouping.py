"""Requests that share a prefix run together, wherever they stand in the input."""

import gzip
import json
import os
import random
import subprocess
import threading
import zlib

import pytest
from chat_models import make_tokenizer, user, write_model
from harness import FIXTURES, command, environment, error_of, jsonl, program_for, run, script
from jobs import wait_until


def questions(documents=100, header=16, seed=1):
    """Five on each document, question by question, as a loop over the questions writes them."""
    rng = random.Random(seed)
    start = rng.choices(range(61), k=header)
    texts = [rng.choices(range(61), k=80) for _ in range(documents)]
    return [
        {"prompt": start + text + [question, 7, 8], "max_tokens": 2, "ignore_eos": True}
        for question in range(5)
        for text in texts
    ]


def least_work(requests):
    """A token for each node of the prompts' trie, and for each generated token but the last."""
    trie, work = {}, 0
    for request in requests:
        for ending in request.get("continuations", [None]):
            node = trie
            for token in request["prompt"] + (ending[:-1] if ending else []):
                work += token not in node
                node = node.setdefault(token, {})
        work += (request.get("max_tokens", 1) - 1) * request.get("n", 1) * request.get("beam_width", 1)
    return work


def arguments(folder, model="gptj"):
    device = ["--device", "cpu", "--dtype", "fp32", "--threads", 1]
    return ["generate", "--model", FIXTURES / model, *device, "--summary", folder / "summary.json"]


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def run_file(folder, requests, *flags, model="gptj", **options):
    """The output, and the summary."""
    (folder / "in.jsonl").write_text(jsonl(requests))
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl", "--overwrite"]
    run(program_for(model), *arguments(folder, model), *files, *flags, **options)
    return (folder / "out.jsonl").read_bytes(), summary_in(folder)


@pytest.mark.parametrize("model", ["gptj", "mistral", "mamba", "jamba"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_any_order_costs_little_more_than_the_least_work(tmp_path, model, replicas):
    by_question = questions()
    by_document = [request for first in range(100) for request in by_question[first::100]]
    for requests in (by_question, by_document, random.Random(2).sample(by_question, 500)):
        _, summary = run_file(
            tmp_path, requests, "--max-batch", 16, "--dp", replicas, model=model, ranks=replicas
        )
        assert 1 <= summary["computed_tokens"] / least_work(requests) <= 1.1


def test_grouping_changes_no_byte_of_the_output(tmp_path):
    kinds = [{}, {"n": 2}, {"beam_width": 2}, {"logprobs": 1}, {"prompt_logprobs": 0}, {"prompt": [999]}, {}]
    requests = [request | kinds[i % 7] for i, request in enumerate(questions(60))]
    flags = ["--max-batch", 4]
    plain, before = run_file(tmp_path, requests, *flags, "--look-ahead", 0, status=3)
    for more, ranks in [([], 1), (["--dp", 2], 2), (["--fixed-batches"], 1)]:
        grouped, after = run_file(tmp_path, requests, *flags, *more, ranks=ranks, status=3)
        assert grouped == plain
        assert after["computed_tokens"] < 0.7 * before["computed_tokens"]


@pytest.mark.parametrize(
    "change",
    [
        lambda request: request | {"n": 2, "max_tokens": 8},
        lambda request: request | {"beam_width": 2},
        lambda request: {"prompt": request["prompt"], "continuations": [[1, 2, 3, 4], [5, 6, 7, 8]]},
    ],
    ids=["samples", "beams", "continuations"],
)
def test_requests_of_several_sequences_are_grouped(tmp_path, change):
    requests = list(map(change, questions()))
    _, summary = run_file(tmp_path, requests, "--max-batch", 16)
    assert summary["computed_tokens"] <= 1.1 * least_work(requests)


def test_a_shard_groups_its_own_requests(tmp_path):
    requests = questions()
    _, summary = run_file(tmp_path, requests, "--max-batch", 16, "--shard", "1/2")
    assert summary["computed_tokens"] <= 1.1 * least_work(requests[1::2])


def test_chats_that_start_while_others_are_still_rendered_waste_little(tmp_path):
    """The template is slow, so that the job does not wait for its window to fill."""
    slow = "{% for _ in range(100000) %}{% endfor %}" * 3 + "{{ messages[0].content }}"
    model = write_model(tmp_path / "model", make_tokenizer(), slow, positions=2048)
    rng = random.Random(4)
    texts = [" ".join(rng.choices(["the", "rank", "tide", "of"], k=400)) for _ in range(80)]
    chats = [
        {"messages": [user(f"{text} {question}")], "max_tokens": 1, "return_token_ids": True}
        for question in "abcde"
        for text in texts
    ]
    output, summary = run_file(tmp_path, chats, "--max-batch", 16, model=model)
    prompts = [{"prompt": json.loads(line)["prompt_token_ids"]} for line in output.splitlines()]
    assert summary["computed_tokens"] <= 1.1 * least_work(prompts)


def pair_apart(between):
    """Two requests with 96 tokens in common. The first stands too far in to start before the window fills."""
    rng = random.Random(3)
    lead = [{"prompt": rng.choices(range(301), k=100), "max_tokens": 1} for _ in range(100)]
    first, second = ({"prompt": [5] * 96 + [last, 1], "max_tokens": 1} for last in (1, 2))
    return [*lead, first, *between, second]


@pytest.mark.parametrize(
    ("flags", "distance", "reused"),
    [
        ([], 32_000, 96),
        ([], 38_000, 0),
        (["--look-ahead", 2000], 1900, 96),
        (["--look-ahead", 2000], 3500, 0),
    ],
)
def test_the_window_holds_a_bounded_number_of_requests(tmp_path, flags, distance, reused):
    requests = pair_apart([{"prompt": [1], "max_tokens": 0}] * distance)
    assert run_file(tmp_path, requests, *flags, "--max-batch", 4)[1]["prefix_hit_tokens"] == reused


def test_the_window_holds_a_bounded_share_of_the_free_memory(tmp_path):
    requests = pair_apart([{"prompt": [1], "max_tokens": 1, "metadata": {"a": "a" * 500_000}}] * 90)
    limited = script(tmp_path / "limited", 'ulimit -d 500000; exec "$@"')
    assert run_file(tmp_path, requests, "--max-batch", 4)[1]["prefix_hit_tokens"] == 96
    assert run_file(tmp_path, requests, "--max-batch", 4, through=limited)[1]["prefix_hit_tokens"] == 0


def test_a_stream_is_grouped_and_answered_while_its_writer_waits(tmp_path):
    requests = questions(24)
    reader, writer = os.pipe()
    os.write(writer, jsonl(requests).encode())  # It fits in the pipe, so there is no pause in it.
    flags = ["--input", "-", "--max-batch", 2, "--look-ahead", 1000]
    words = ["timeout", "120", *command("lockstep", *arguments(tmp_path), *flags)]
    with subprocess.Popen(words, stdin=reader, stdout=subprocess.PIPE, env=environment()) as process:
        os.close(reader)
        with open(writer, "w") as more:
            lines = [json.loads(process.stdout.readline())["line"] for _ in requests]
            for _ in range(3):
                print(json.dumps({"prompt": [1], "max_tokens": 1}), file=more, flush=True)
                lines.append(json.loads(process.stdout.readline())["line"])
    assert (process.returncode, lines) == (0, list(range(1, 124)))
    assert summary_in(tmp_path)["computed_tokens"] <= 1.1 * least_work(requests)


@pytest.mark.parametrize("stream", ["--input", "--output"])
def test_a_job_that_cannot_be_resumed_keeps_its_order_unless_told(tmp_path, stream):
    """So a stop finds nearly all of its finished results in the output."""
    requests = questions()
    _, in_order = run_file(tmp_path, requests, "--max-batch", 1, "--look-ahead", 0)
    files = {"--input": tmp_path / "in.jsonl", "--output": tmp_path / "other.jsonl", stream: "-"}
    flags = [word for pair in files.items() for word in pair]
    run("lockstep", *arguments(tmp_path), *flags, "--max-batch", 1, stdin=jsonl(requests))
    assert summary_in(tmp_path)["computed_tokens"] == in_order["computed_tokens"] > 2 * least_work(requests)


def test_all_lines_before_the_damage_in_a_stream_are_answered(tmp_path):
    damaged = gzip.compress(jsonl(questions()).encode())[:-40]
    whole_lines = zlib.decompressobj(wbits=31).decompress(damaged).count(b"\n")
    os.mkfifo(tmp_path / "in.jsonl.gz")
    threading.Thread(target=(tmp_path / "in.jsonl.gz").write_bytes, args=[damaged], daemon=True).start()
    flags = ["--input", tmp_path / "in.jsonl.gz", "--look-ahead", 1000]
    done = run("lockstep", *arguments(tmp_path), *flags, status=1)
    assert done.stdout.count("\n") == whole_lines > 400


def test_a_killed_job_keeps_the_results_that_ran_ahead_and_groups_the_rest(tmp_path):
    requests = questions(400)
    whole, _ = run_file(tmp_path, requests, model="mamba")
    output, side_file = tmp_path / "killed.jsonl", tmp_path / "killed.jsonl.pending"
    job = [*arguments(tmp_path, "mamba"), "--input", tmp_path / "in.jsonl", "--output", output, "--resume"]

    slowly = command("lockstep", *job, "--max-batch", 1, "--step-tokens", 1)
    process = subprocess.Popen(slowly, stderr=subprocess.PIPE, env=environment())
    wait_until(lambda: side_file.exists() and side_file.read_bytes().count(b"\n") > 20, process)
    process.kill()
    process.communicate(timeout=30)

    written = output.read_bytes().count(b"\n")
    saved = {*range(written), *(int(line.split()[1]) for line in side_file.read_bytes().split(b"\n")[:-1])}
    assert written < 400 and len(saved) > max(written, 20)
    run("lockstep", *job, "--max-batch", 4)
    assert output.read_bytes() == whole
    summary = summary_in(tmp_path)
    assert summary["resumed"] == len(saved)
    rest = [request for place, request in enumerate(requests) if place not in saved]
    assert summary["this_attempt"]["computed_tokens"] <= 1.1 * least_work(rest)


def test_a_job_stops_if_the_first_hundred_requests_to_run_fail(tmp_path):
    """Those of the first hundred lines would not all have run until the job was nearly over."""
    hopeless = {"allowed_token_ids": [5], "bad_words": [[8, 5]]}
    (tmp_path / "in.jsonl").write_text(jsonl(request | hopeless for request in questions(100) * 10))
    output = tmp_path / "out.jsonl"
    files = ["--input", tmp_path / "in.jsonl", "--output", output]
    assert "the first 100 requests all failed" in error_of("lockstep", *arguments(tmp_path), *files)
    assert output.read_text().count("\n") < 100
