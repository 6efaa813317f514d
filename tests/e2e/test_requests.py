"""Request files as people write them, and the command line."""

import json
import subprocess

import pytest
from harness import (
    FIXTURES,
    command,
    environment,
    error_of,
    generate,
    ids,
    jsonl,
    parse_jsonl,
    run,
    script,
    summary_of,
    unnumbered,
)

MODEL = ["generate", "--model", FIXTURES / "gptj", "--device", "cpu", "--dtype", "fp32"]
CLEAN = jsonl([{"prompt": "the rank"}, {"custom_id": "größe", "prompt": [5, 6]}, {"prompt": "大小"}]).encode()


def run_file(tmp_path, content, *flags, name="in.jsonl", **options):
    (tmp_path / name).write_bytes(content)
    return run("lockstep", *MODEL, "--input", tmp_path / name, "--output", "-", *flags, **options)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b"\n", b"\n\xef\xbb\xbf"),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no final newline", "joined files"],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, saved):
    found, wanted = (parse_jsonl(run_file(tmp_path, content).stdout) for content in (saved, CLEAN))
    assert unnumbered(found) == unnumbered(wanted)
    lines = saved.splitlines()
    assert [result["line"] for result in found] == [
        1 + i for i, line in enumerate(lines) if b"prompt" in line
    ]


def test_utf16_is_refused_by_name(tmp_path):
    assert "is saved as UTF-16" in run_file(tmp_path, CLEAN.decode().encode("utf-16"), status=1).stderr


def test_a_txt_file_holds_one_prompt_a_line(tmp_path):
    prompts = ['{"not": json', " the rank $(x) "]
    results = run_file(tmp_path, "\r\n\r\n".join(prompts).encode(), name="in.txt").stdout
    assert unnumbered(parse_jsonl(results)) == unnumbered(generate("gptj", [{"prompt": p} for p in prompts]))


def test_a_return_within_a_line_of_text_is_part_of_its_prompt(tmp_path):
    results = parse_jsonl(
        run_file(tmp_path, b"a\n\nb\rc\n", "--echo", "--max-tokens", 0, name="in.txt").stdout
    )
    assert [(result["line"], result["choices"][0]["text"]) for result in results] == [(1, "a"), (3, "b\rc")]


@pytest.mark.parametrize("content", [CLEAN, b'\xef\xbb\xbf\n{"prompt": "a",}\n', b'{"text": "a"}'])
def test_json_lines_in_a_txt_file_are_refused(tmp_path, content):
    done = run_file(tmp_path, content, name="in.txt", status=1)
    assert (done.stdout, "name the file .jsonl" in done.stderr) == ("", True)


BAD_LINES = [
    (b'{"prompt": "a"', "not valid JSON"),
    (b"[1, 2]", "expected one JSON object a line, found [1,2]"),
    (b'{"prompt": "\xff"}', "not valid JSON"),
    (b'{"max_tokens": 3}', "prompt is missing"),
    (b'{"prompt": "a", "max_token": 3}', 'unknown field "max_token"'),
    (b'{"prompt": [1, 301]}', "prompt has the token id 301; this model's are 0 to 300"),
    (b'{"prompt": [-1]}', "prompt has the token id -1"),
    (b'{"prompt": [4294967297]}', "found 4294967297"),
    (b'{"prompt": [1, "b"]}', "must hold token ids"),
    (b'{"prompt":"a"}\0{"prompt":"b"}', "zero byte"),
    (b'{"prompt": "a", "best_of": 2}', "best_of must equal n"),
    (b'{"prompt": "a", "suffix": "b"}', "suffix must be null or empty"),
    (b'{"prompt": [' + b"[1]," * 1024 + b"[1]]}", "up to 1024 prompts, found 1025"),
    (b'{"prompt": "a", "max_tokens": "3"}', 'max_tokens must be a whole number, found "3"'),
    (b'{"prompt": "a", "max_tokens": 1.5}', "max_tokens must be a whole number"),
    (b'{"prompt": "a", "max_tokens": 1e400}', "not valid JSON"),
    (b'{"prompt": "a", "temperature": -1}', "temperature must be from 0"),
    (b'{"prompt": "a", "top_p": 1.1}', "top_p must be from 0 to 1, found 1.1"),
    (b'{"prompt": "a", "n": 0}', "n must be from 1"),
    (b'{"prompt": "a", "n": 3, "beam_width": 2}', "n must be at most beam_width"),
    (b'{"prompt": "a", "logit_bias": {"x": 1}}', "logit_bias must be an object from token ids"),
    (b'{"prompt": "a", "logit_bias": {"999": 1}}', "logit_bias has the token id 999"),
    (b'{"prompt": "a", "logit_bias": {"5": 1, "05": -1}}', "found 5 in two spellings"),
    (b'{"prompt": "a", "stop": [""]}', "stop has an empty string"),
    (b'{"prompt": "a", "bad_words": [[]]}', "bad_words has an empty entry"),
    (b'{"prompt": "a", "stream": true}', "stream must be false"),
    (b'{"prompt": "a", "custom_id": [1]}', "custom_id must be a string or a number"),
    (b'{"prompt": ' + b"[" * 100_000, "deeper than the limit of 64"),
    (b'{"prompt": "' + b"a" * (16 << 20) + b'"}', "longer than the limit of 16 MiB"),
]


def test_fields_are_read_in_the_order_given_however_many_there_are():
    many = {"prompt": "a", "logit_bias": {str(token): 0 for token in range(500_000)}}
    requests = [{"top_p": 2, "n": 0, "prompt": "a"}, {"n": 0, "top_p": 2, "prompt": "a"}, many]
    messages = [result["error"]["message"] for result in generate("gptj", requests, status=3)]
    assert [message.split()[2] for message in messages] == ["top_p", "n", "logit_bias"]


@pytest.mark.parametrize("flags", [[], ["--dp", 2]])
def test_each_bad_request_gets_its_own_record_and_the_job_goes_on(tmp_path, flags):
    good = b'{"prompt": [5], "temperature": 0}'
    content = b"\n".join(line for bad, _ in BAD_LINES for line in (bad, b"", good))
    done = run_file(tmp_path, content, *flags, status=3, ranks=2 if flags else 1)
    results = parse_jsonl(done.stdout)
    assert [result["custom_id"] for result in results] == [str(i) for i in range(2 * len(BAD_LINES))]
    for i, (_, reason) in enumerate(BAD_LINES):
        assert results[2 * i]["error"]["message"].startswith(f"line {3 * i + 1}: ")
        assert reason in results[2 * i]["error"]["message"]
        assert ids(results[2 * i + 1]) == ids(results[1])
    assert "some requests have an error record" in done.stderr.splitlines()[-1]


def test_unused_openai_fields_nulls_and_whole_floats_are_accepted():
    loose = {
        "prompt": [5.0],
        "max_tokens": 4.0,
        "model": "m",
        "user": "u",
        "stream": False,
        "stop": None,
        "top_k": -1,
    }
    assert generate("gptj", [loose]) == generate("gptj", [{"prompt": [5], "max_tokens": 4}])


def test_a_result_that_could_be_too_large_is_refused_before_any_work(tmp_path):
    huge = {"prompt": [5] * 16_000, "n": 1024, "echo": True, "logprobs": 20}
    limited = script(tmp_path / "limited", 'ulimit -v 3000000; exec "$@"')
    (refused, answered), summary = summary_of(
        tmp_path, "mamba", [huge, {"prompt": [5], "max_tokens": 1}], through=limited, status=3
    )
    assert "the limit is 512 MiB" in refused["error"]["message"]
    assert ("choices" in answered, summary["computed_tokens"]) == (True, 1)


def test_an_empty_prompt_begins_with_the_start_token():
    assert generate("gptj", [{"prompt": ""}]) == generate("gptj", [{"prompt": [0]}])


def test_flags_set_the_defaults():
    fields = {
        "max_tokens": 7,
        "top_p": 0.9,
        "stop": ["a", "b c"],
        "stop_token_ids": [3, 4],
        "logit_bias": {"9": 4},
        "ignore_eos": True,
        "logprobs": 1,
    }
    flags = [
        "--max-tokens",
        7,
        "--top-p",
        ".9",
        "--stop",
        "a",
        "--stop",
        "b c",
        "--stop-token-ids",
        "3,4",
        "--logit-bias",
        '{"9": 4}',
        "--ignore-eos",
        "--logprobs",
        1,
    ]
    requests = [{"prompt": [i]} for i in range(20)] + [{"prompt": [5], "max_tokens": 2}]
    assert generate("gptj", requests, *flags) == generate(
        "gptj", [{**fields, **request} for request in requests]
    )


def test_a_batch_envelope_is_answered_in_one():
    body = {"prompt": [5], "temperature": 0}
    envelope = {"custom_id": "e", "method": "POST", "url": "/v1/completions", "body": body}
    wrapped, plain, chat = generate(
        "gptj", [envelope, body, {**envelope, "url": "/v1/chat/completions"}], status=3
    )
    assert (wrapped["custom_id"], wrapped["error"], wrapped["response"]["status_code"]) == ("e", None, 200)
    assert wrapped["response"]["body"]["choices"] == plain["choices"]
    assert (chat["response"]["status_code"], chat["response"]["body"]) == (400, None)
    assert "the field messages is missing" in chat["error"]["message"]


@pytest.mark.parametrize("flags", [[], ["--stop", "hat"], ["--echo"], ["--n", 2]])
def test_prompt_prints_the_text_of_the_result(flags):
    flags = [*flags, "--max-tokens", 100, "--ignore-eos"]
    (result,) = generate("gptj", [{"prompt": "the rank"}], *flags)
    printed = subprocess.run(
        command("lockstep", *MODEL, "--prompt", "the rank", *flags), capture_output=True, check=True
    )
    assert printed.stdout.decode() == "".join(choice["text"] + "\n" for choice in result["choices"])


def test_a_stream_is_answered_line_by_line():
    arguments = command("lockstep", *MODEL, "--input", "-", ranks=2)
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as job:
        for name in "ab":
            job.stdin.write(jsonl([{"custom_id": name, "prompt": [5]}]).encode())
            job.stdin.flush()
            assert json.loads(job.stdout.readline())["custom_id"] == name
        job.stdin.close()
        assert job.wait(30) == 0


def test_the_summary_counts_the_job(tmp_path):
    content = jsonl([{"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "n": 2}, {}]).encode()
    run_file(tmp_path, content, "--summary", tmp_path / "s.json", status=3)
    summary = json.loads((tmp_path / "s.json").read_text())
    assert [summary[key] for key in ("requests", "errors", "prompt_tokens", "completion_tokens")] == [
        2,
        1,
        2,
        6,
    ]
    assert summary["peak_memory_bytes"] > 1e6


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        ([], 2, "a command is required"),
        ([*MODEL, "--promt", "a"], 2, '"--promt"'),
        ([*MODEL], 2, "give either --prompt or --input"),
        (
            [*MODEL, "--prompt", "a", "--max-tokens", "many"],
            2,
            '--max-tokens: must be a whole number, found "many"',
        ),
        ([*MODEL, "--prompt", "a", "--top-p", "2"], 2, "--top-p: must be from 0 to 1, found 2"),
        ([*MODEL, "--prompt", "a", "--memory-limit", "12Q"], 2, "--memory-limit: expected a size"),
        ([*MODEL, "--prompt", "a", "--tp", "4"], 2, "mpirun -n 4"),
        (
            [*MODEL, "--input", "-", "--output", "o", "--resume"],
            2,
            "--resume needs --input to name an ordinary file",
        ),
        ([*MODEL, "--input", "absent.jsonl", "--output", "o"], 1, "cannot open absent.jsonl"),
        ([*MODEL, "--prompt", "a", "--output", "absent/o"], 1, "cannot open absent/o"),
        ([*MODEL, "--prompt", "a", "--max-tokens", "200"], 1, "this model holds 128"),
    ],
)
def test_a_mistake_ends_all_ranks_with_one_message(tmp_path, arguments, status, reason, ranks):
    assert reason in error_of("lockstep", *arguments, status=status, ranks=ranks, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["generate", "perplexity", "merge", "convert", "tune", "bench", "doctor"])
def test_each_command_has_help_with_an_example_and_a_version(name):
    example, statuses = run("lockstep", name, "--help").stdout.split("Example:")[1].split("Exit status:")
    assert f"lockstep {name} " in example and "2 wrong usage" in statuses
    assert run("lockstep", name, "--version").stdout.startswith("lockstep 0.")
