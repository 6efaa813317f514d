"""lockstep.table, against `lockstep generate` on prompts that are written out here."""

import csv
import datetime
import gzip
import json
import os
import subprocess
import sys
from typing import Literal

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from chat_models import make_tokenizer, template, user, write_model
from harness import BUILD, ENVIRONMENT, FIXTURES, ROOT, environment, generate, jsonl, parse_jsonl
from jobs import wait_until

sys.path.insert(0, str(ROOT / "python"))
from lockstep import LockstepError, LockstepWarning, table  # noqa: E402

GPTJ = FIXTURES / "gptj"
OPTIONS = {"device": "cpu", "dtype": "fp32", "max_tokens": 8}
TEMPLATE = "Is {{ review }} good?"
ROWS = [
    {"id": "007", "review": 'the "rank", é\nagain'},
    {"id": "1e3", "review": "{{ id }}"},
    {"id": "NA", "review": ""},
]
CLEAN = 'id,review\n007,"the ""rank"", é\nagain"\n1e3,{{ id }}\nNA,\n'


@pytest.fixture(autouse=True)
def built_program(monkeypatch, tmp_path):
    for name, value in {**ENVIRONMENT, "LOCKSTEP_PROGRAM": str(BUILD / "bin" / "lockstep")}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def labelled():
    results = generate("gptj", [{"prompt": f"Is {row['review']} good?", "max_tokens": 8} for row in ROWS])
    choices = [result["choices"][0] for result in results]
    return [
        {**row, "output": choice["text"], "finish_reason": choice["finish_reason"], "error": None}
        for row, choice in zip(ROWS, choices, strict=True)
    ]


def saved(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def read_csv(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def start(*arguments, model=GPTJ):
    words = [
        sys.executable,
        "-m",
        "lockstep.table",
        "--model",
        model,
        "--device",
        "cpu",
        "--dtype",
        "fp32",
        *arguments,
    ]
    return subprocess.Popen(
        list(map(str, words)),
        env=environment({"PYTHONPATH": ROOT / "python"}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def command(*arguments, status=0, **options):
    process = start(*arguments, **options)
    printed, log = process.communicate(timeout=120)
    assert process.returncode == status, log
    return printed + log


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("clean.csv", CLEAN, {}),
        ("excel.CSV", "\ufeff" + CLEAN.replace('"\n', '"\r\n').replace("w\n", "w\r\n").rstrip(), {}),
        (
            "padded.csv",
            '\nid,review,,\n007,"the ""rank"", é\nagain",,\n\n1e3,{{ id }},,\nNA,,,\n,,,\n,,,\n',
            {},
        ),
        (
            "german.csv",
            CLEAN.replace(",", ";").replace('"; é', '", é').encode("cp1252"),
            {"delimiter": ";", "encoding": "cp1252"},
        ),
        (
            "unicode.tsv",
            CLEAN.replace(",", "\t").replace('"\t é', '", é').encode("utf-16"),
            {"encoding": "utf-16"},
        ),
        ("packed.csv.gz", gzip.compress(CLEAN.encode()), {}),
        ("rows.jsonl", "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_a_table_gives_the_same_rows_however_it_is_saved(labelled, name, content, options):
    assert table.run(GPTJ, saved(name, content), TEMPLATE, **OPTIONS, **options).to_pylist() == labelled


@pytest.mark.parametrize(
    ("content", "text", "message"),
    [
        (CLEAN.encode("cp1252"), TEMPLATE, "is not UTF-8 text.*--encoding"),
        (CLEAN.encode("utf-16"), TEMPLATE, "is not UTF-8 text.*utf-16"),
        ("id;review\n1;a, b\n", TEMPLATE, "by semicolons. Give --delimiter ';'"),
        ("sep=,\nid,review\n", TEMPLATE, "begins with 'sep=,'"),
        ('id,review\n1,a\n2,"open\n3,c\n', TEMPLATE, "line 3 has a stray or unclosed quote"),
        ("id,review\n1,a, b\n", TEMPLATE, "line 2 has 3 cell.s.; expected 2"),
        ("id, review\n1, a\n", TEMPLATE, "Remove the spaces around that name"),
        ("id,id\n1,2\n", TEMPLATE, "2 columns named 'id'"),
        ("", TEMPLATE, "is empty"),
        ("review,output\na,b\n", TEMPLATE, "already has a column 'output'"),
        (CLEAN, "{{ reviw }}", "uses 'reviw', but in.csv has the columns 'id', 'review'"),
        (CLEAN, "{{ row['Review'] }}", "uses 'Review'"),
        (CLEAN, "Is {review} good?", "uses no column"),
        ("id,self\n1,a\n", "{{ id }} {{ self }}", "self is a word of Jinja's"),
        (CLEAN, "{{ id }} {{ range }}", "prints a function"),
        ("id;review, long\n1;2,5\n", TEMPLATE, "name it with --delimiter"),
        ("My reviews,,\nid,review,stars\n1,a,5\n", TEMPLATE, "no title above them"),
        (CLEAN, "{{ the review }}", "is not Jinja, at line 1"),
        (CLEAN, "{{ review.__class__.__mro__ }}", "all fail.*unsafe"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(content, text, message):
    with pytest.raises(LockstepError, match=message):
        table.run(GPTJ, saved("in.csv", content), text, "out.parquet", **OPTIONS)
    assert os.listdir() == ["in.csv"]


def prompts_of(source, text, **options):
    return table.run(GPTJ, source, text, device="cpu", max_tokens=0, echo=True, **options)[
        "output"
    ].to_pylist()


def test_quotes_in_a_tsv_never_swallow_rows_unasked():
    saved("in.tsv", 'id\tx\n1\t"Great film\n2\tb\n3\tscreen of 5"\n')
    with pytest.raises(LockstepError, match="line 2 holds tabs and line ends.*--quoting none"):
        prompts_of("in.tsv", "{{ x }}")
    assert prompts_of("in.tsv", "{{ x }}", quoting="none") == ['"Great film', "b", 'screen of 5"']
    assert prompts_of("in.tsv", "{{ x }}", quoting="csv") == ["Great film\n2\tb\n3\tscreen of 5"]


def test_cells_reach_the_prompt_as_people_would_write_them():
    source = pa.table(
        {
            "items": [["é", None]],
            "s": [{"keys": "k", "gone": None}],
            "f": pa.array([0.1], pa.float32()),
            "unused": pa.array([2**31 - 1], pa.date32()),
        }
    )
    assert prompts_of(source, "{{ row.items }} {{ s.keys }}{{ s.gone }} {{ f }}") == ['["é", null] k 0.1']


def test_each_format_is_written_with_the_inputs_types(labelled):
    more = {
        "when": [datetime.date(2020, 1, 2), None, None],
        "small": pa.array([1, None, 3], pa.int8()),
        "tags": [["a"], [], None],
    }
    source = pa.table({**pa.Table.from_pylist(ROWS).to_pydict(), **more})
    pq.write_table(source, "in.parquet", row_group_size=2)
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        command(
            "--input",
            "in.parquet",
            "--template",
            TEMPLATE,
            "--output",
            name,
            "--max-tokens",
            8,
            "--tp",
            1 + (name == "out.csv"),
        )
    written = pq.read_table("out.parquet")
    assert written.select(source.column_names) == source
    assert written.select(list(labelled[0])).to_pylist() == labelled
    with open("out.jsonl", encoding="utf-8") as file:
        assert parse_jsonl(file.read())[0] == {**labelled[0], "when": "2020-01-02", "small": 1, "tags": ["a"]}
    assert [(row["id"], row["review"], row["tags"]) for row in read_csv("out.csv")] == [
        (row["id"], row["review"], tags) for row, tags in zip(ROWS, ['["a"]', "[]", ""], strict=True)
    ]


def test_json_lines_keep_their_own_keys_and_types():
    rows = [{"id": 1, "review": "a", "x": {"p": 1}}, {"id": "b", "x": {"q": 10**30}}]
    table.run(GPTJ, saved("in.jsonl", jsonl(rows)), TEMPLATE, "out.jsonl", prefix="my_", **OPTIONS)
    with open("out.jsonl", encoding="utf-8") as file:
        assert [
            {key: row[key] for key in row if not key.startswith("my_")} for row in map(json.loads, file)
        ] == rows
    with pytest.raises(LockstepError, match="column 'id' fits no one type"):
        table.run(GPTJ, "in.jsonl", TEMPLATE, "out.parquet", **OPTIONS)


@pytest.mark.parametrize(
    ("text", "cell"),
    [(text, "'" + text) for text in ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", " \n=1", "\uff1d1"]]
    + [(text, text) for text in ["-5", "a;=1"]],
)
def test_model_text_cannot_become_a_formula(text, cell):
    options = {**OPTIONS, "max_tokens": 30, "structured_outputs": {"choice": [text]}}
    table.run(GPTJ, pa.table({"review": [text]}), TEMPLATE, "out.csv", **options)
    [row] = read_csv("out.csv")
    assert (row["review"], row["output"]) == (cell, cell)


def test_a_csvs_own_cells_and_other_formats_stay_exact():
    options = {
        **OPTIONS,
        "max_tokens": 40,
        "json_schema": {"properties": {"f": {"const": "=1"}}, "required": ["f"]},
    }
    table.run(GPTJ, saved("in.csv", "review\n+1 555\n"), TEMPLATE, "out.csv", **options)
    assert [(row["review"], row["f"]) for row in read_csv("out.csv")] == [("+1 555", "'=1")]
    assert table.run(GPTJ, "in.csv", TEMPLATE, **options)["f"].to_pylist() == ["=1"]


class Inner(pydantic.BaseModel):
    on: bool


class Label(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)
    sure: bool | None
    inner: Inner


def test_a_chat_models_schema_fields_become_columns_of_a_dataframe(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer(), template("turns"))
    frame = pandas.DataFrame({"the review": ["a", None, "c"], 5: [1, 2, 3]}, index=["x", "y", "x"])
    found = table.run(
        model,
        frame,
        "{{ row['the review'] }}!",
        json_schema=Label,
        system="Be brief.",
        device="cpu",
        dtype="fp32",
    )
    system = {"role": "system", "content": "Be brief."}
    requests = [
        {"messages": [system, user(text)], "structured_outputs": {"json": Label.model_json_schema()}}
        for text in ("a!", "!", "c!")
    ]
    answers = [result["choices"][0]["message"]["content"] for result in generate(model, requests)]
    labels = [Label.model_validate_json(answer) for answer in answers]
    assert found[["the review", 5]].equals(frame)
    assert list(found["output"]) == answers
    assert list(zip(found["mood"], found["stars"], map(json.loads, found["inner"]), strict=True)) == [
        (each.mood, each.stars, each.inner.model_dump()) for each in labels
    ]
    assert (str(found["stars"].dtype), str(found["sure"].dtype)) == ("Int64", "boolean")


def test_a_row_that_fails_keeps_its_place_and_can_be_corrected():
    rows = "n,review\n1,a\n0,b\n1," + "x y " * 200 + "\n"
    flags = [
        "--input",
        saved("in.csv", rows),
        "--output",
        "out.csv",
        "--template",
        "{{ review }} {{ 1 // n|int }}",
    ]
    assert "3 requests, 2 bad" in command(*flags, "--dry-run", status=3) and os.listdir() == ["in.csv"]
    assert "a request failed at row 3: prompt has" in command(*flags, status=3)
    first, *bad = read_csv("out.csv")
    assert [row["error"][:22] for row in bad] == ["the template failed: Z", "prompt has 802 tokens;"]
    saved("in.csv", "n,review\n1,a\n1,b\n1,c\n")
    assert "the table or the template has changed" in command(*flags, "--resume", status=1)
    assert "(1 resumed)" in command(*flags, "--resume", "--retry-errors")
    assert read_csv("out.csv")[0] == first and not any(row["error"] for row in read_csv("out.csv"))


def test_an_answer_that_is_cut_off_has_an_error_and_no_fields():
    with pytest.warns(LockstepWarning, match="1 row.s. have an error.*cut off"):
        [row] = table.run(
            GPTJ, pa.table({"review": ["a"]}), TEMPLATE, json_schema=Label, **OPTIONS
        ).to_pylist()
    assert (row["finish_reason"], row["mood"], row["output"][0]) == ("length", None, "{")


def test_a_killed_job_resumes_and_no_output_is_replaced_unasked(tmp_path):
    saved("in.csv", "review\n" + "".join(f"{i}\n" for i in range(20000)))
    flags = ["--input", "in.csv", "--template", TEMPLATE, "--max-tokens", 30, "--output"]
    results = tmp_path / "out.csv.lockstep/results.jsonl"
    process = wait_until(lambda: results.exists() and results.stat().st_size, start(*flags, "out.csv"))
    process.kill()
    process.communicate()
    assert not os.path.exists("out.csv")
    assert "Use --resume" in command(*flags, "out.csv", status=1)
    log = command(*flags, "out.csv", "--resume", "--progress", "bar")
    assert "resuming after" in log and "20000/20000" in log
    command(*flags, "whole.csv")
    assert read_csv("out.csv") == read_csv("whole.csv")
    assert "no weights are loaded" in command(*flags, "out.csv", "--resume")
    saved("out.csv", "my edits")
    assert "is not what this job wrote" in command(*flags, "out.csv", "--resume", status=1)
    assert "are the same file" in command(*flags, "in.csv", "--overwrite", status=1)
    assert "unexpected argument" in command(*flags, "other.csv", "--max-tokns", 3, status=2)
    assert (tmp_path / "out.csv").read_text() == "my edits"
