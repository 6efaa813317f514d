"""Tokenizer files, through the small `tokenize` program. The expected ids are Hugging Face's."""

import json
import shutil

import pytest
from harness import FIXTURES, error_of, jsonl, parse_jsonl, run

TOKENIZE = "../test-bin/tokenize"
TOKENIZERS = FIXTURES / "tokenizers"
KINDS = sorted(folder.name for folder in TOKENIZERS.iterdir())


def check_against_reference(folder):
    cases = parse_jsonl((folder / "expected.jsonl").read_text())
    results = parse_jsonl(run(TOKENIZE, folder, stdin=jsonl(case["input"] for case in cases)).stdout)
    assert len(cases) >= 100
    assert [{"input": case["input"], **result} for case, result in zip(cases, results, strict=True)] == cases


def copy_of(kind, tmp_path):
    return shutil.copytree(TOKENIZERS / kind, tmp_path / kind)


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_equal_hugging_faces(kind):
    check_against_reference(TOKENIZERS / kind)


def test_merges_may_be_strings_as_in_older_files(tmp_path):
    path = copy_of("gpt2", tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    content["model"]["merges"] = [" ".join(merge) for merge in content["model"]["merges"]]
    del content["model"]["type"]
    path.write_text(json.dumps(content))
    check_against_reference(path.parent)


def test_files_checked_out_on_windows_read_the_same(tmp_path):
    folder = copy_of("vocab-merges", tmp_path)
    for name in ("vocab.json", "merges.txt"):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") + b"\r\n")
    check_against_reference(folder)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "sentencepiece", "tekken", "bloom", "gemma"])
def test_a_megabyte_in_one_word_comes_back_whole(kind):
    texts = ["a" * 1_000_000, "x" + " " * 200_000]
    results = parse_jsonl(run(TOKENIZE, TOKENIZERS / kind, stdin=jsonl(texts)).stdout)
    assert [result["text"].endswith(text) for result, text in zip(results, texts, strict=True)] == [
        True,
        True,
    ]


def test_a_long_run_of_combining_marks_is_put_in_order():
    [result] = parse_jsonl(run(TOKENIZE, TOKENIZERS / "neox", stdin=jsonl(["\u0301\u0323" * 100_000])).stdout)
    assert (result["text"] == "\u0323" * 100_000 + "\u0301" * 100_000) is True


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("normalizer", {"type": "Lowercase"}, "normalizer 'Lowercase' is not supported"),
        ("pre_tokenizer", {"type": "Whitespace"}, "pre-tokenizer 'Whitespace' is not supported"),
        ("post_processor", {"type": "BertProcessing"}, "post-processor 'BertProcessing' is not supported"),
        ("decoder", {"type": "WordPiece"}, "decoder 'WordPiece' is not supported"),
        ("model.type", "Unigram", "model 'Unigram' is not supported"),
        ("model.dropout", 0.1, "dropout '0.1' is not supported"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.unk_token", "<unk>", "unknown token '<unk>' is not in the vocabulary"),
        ("model.merges", [["a", "nowhere"]], "'nowhere' is not in the vocabulary"),
        ("model.merges", ["one"], "expected a merge of two tokens"),
        ("model.vocab.a", 2**31, "expected a token id from 0 to 2097151; found 2147483648"),
        ("model.vocab.a", -1, "expected a token id"),
        ("model", None, 'expected an object for "model"'),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "("}}, "the pattern '(' is not supported"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "a*"}}, "can match empty text"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[a-c&&b]"}}, "an intersection of classes"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[a[^b]]"}}, "a negated class in a class"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[[a]-z]"}}, "a - next to a bracket"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "a{1,3}+"}}, "a + after a count"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": r"\h"}}, r"it has \h or \H"),
        ("pre_tokenizer", {"type": "Split"}, "key 'pattern' not found"),
    ],
)
def test_what_is_unsupported_or_broken_is_refused_by_name(tmp_path, path, value, message):
    content = json.loads((TOKENIZERS / "gpt2" / "tokenizer.json").read_text())
    *parents, key = path.split(".")
    node = content
    for parent in parents:
        node = node[parent]
    node[key] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    error = error_of(TOKENIZE, tmp_path)
    assert error.startswith(str(tmp_path / "tokenizer.json"))
    assert message in error


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gpt2", "tokenizer.json"), ("vocab-merges", "vocab.json"), ("sentencepiece", "tokenizer.model")],
)
def test_a_cut_file_is_refused_by_name(tmp_path, kind, name):
    path = copy_of(kind, tmp_path) / name
    path.write_bytes(path.read_bytes()[:-25])
    assert error_of(TOKENIZE, path.parent).startswith(str(path))


def test_a_vocabulary_without_its_merges_is_refused(tmp_path):
    folder = copy_of("vocab-merges", tmp_path)
    (folder / "merges.txt").unlink()
    assert "merges.txt" in error_of(TOKENIZE, folder)
