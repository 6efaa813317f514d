"""Programs that were written against a release still work."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import BUILD, FIXTURES, ROOT, environment, expected, generate, ids, parse_jsonl

RELEASED = ROOT / "tests/released/8a46c3c"
MODEL = FIXTURES / "gptj"
CASE = expected("gptj")["cases"][2]


def output_of(*command, cwd, **env):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=environment(env), capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script_that_uses_every_flag(tmp_path):
    path = f"{BUILD / 'bin'}:{os.environ['PATH']}"
    output = output_of("bash", RELEASED / "flags.sh", MODEL, CASE["prompt"], cwd=tmp_path, PATH=path)
    assert [ids(result) for result in parse_jsonl(output)] == [[CASE["token_ids"]]] * 3
    assert json.loads((tmp_path / "summary.json").read_text())["completion_tokens"] == 12
    assert json.loads((tmp_path / "bench.json").read_text())["decode_tokens_per_s"] > 0


def test_a_program_that_uses_the_library_gets_what_a_job_would(tmp_path):
    link = [f"-L{BUILD / 'lib'}", f"-Wl,-rpath,{BUILD / 'lib'}", "-llockstep"]
    output_of("g++", "-std=c++20", f"-I{ROOT / 'include'}", RELEASED / "library.cpp", *link, cwd=tmp_path)
    lines = output_of(tmp_path / "a.out", MODEL, *CASE["prompt"], cwd=tmp_path).splitlines()

    filters = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
    requests = [
        {"prompt": CASE["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True},
        {"prompt": "the tide", "max_tokens": 12, **filters, "seed": 2**64 - 1, "stop": ["e"]},
        {"prompt": "the tide"},
        {"prompt": "", "max_tokens": 3},
    ]
    choices = [result["choices"][0] for result in generate("gptj", requests)]
    assert choices[0]["token_ids"] == CASE["token_ids"]
    assert lines == [
        f"|{len(c['text'].encode())}|{c['finish_reason'] == 'stop':d}| {' '.join(map(str, c['token_ids']))}"
        for c in choices
    ] + ["top_p must be from 0 to 1, found 2|0|0|"]


@pytest.fixture
def installed_from_a_clone(tmp_path):
    """What `pip install .` leaves: a copy of the package, and a record of where it came from."""
    clone, site = tmp_path / "a clone", tmp_path / "site"
    clone.mkdir()
    (clone / "build").symlink_to(BUILD)
    shutil.copytree(ROOT / "python/lockstep", site / "lockstep")
    record = site / "lockstep-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: lockstep\nVersion: 0.1.0\n")
    (record / "direct_url.json").write_text(json.dumps({"url": clone.as_uri(), "dir_info": {}}))
    return site


def test_a_program_that_uses_the_python_package(tmp_path, installed_from_a_clone):
    program = [sys.executable, RELEASED / "package.py", MODEL, CASE["prompt"]]
    output = output_of(*program, cwd=tmp_path, PYTHONPATH=installed_from_a_clone, LOCKSTEP_PROGRAM="")
    first_of_two, alone, token_ids, bad, refusal = json.loads(output)
    [result] = generate("gptj", [{"prompt": "the tide", "max_tokens": 12, "temperature": 0}])
    assert first_of_two == alone == result["choices"][0]["text"]
    assert token_ids == CASE["token_ids"]
    assert "n must be from 1" in bad and "top_p must be from 0 to 1" in refusal
