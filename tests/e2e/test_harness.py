"""The model for lm-evaluation-harness, against what transformers gave for the fixtures."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import BUILD, ENVIRONMENT, FIXTURES, ROOT, expected, run
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path.insert(0, str(ROOT / "python"))
from lockstep.harness import LockstepLM  # noqa: E402

CASES = expected("gpt2")["cases"]
POSITIONS = 128
END = "<|endoftext|>"
# One character for each of the model's 101 ids, in GPT-2's alphabet for bytes.
LETTERS = [END, *map(chr, range(33, 127)), "Ġ", "Ċ", "ĉ", "Ā", "ā", "Ă"]


@pytest.fixture(autouse=True)
def built_program(monkeypatch):
    for name, value in {**ENVIRONMENT, "LOCKSTEP_PROGRAM": str(BUILD / "bin" / "lockstep")}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As in openai-community/gpt2, only the model's type says which token is the end token."""
    folder = shutil.copytree(FIXTURES / "gpt2", tmp_path_factory.mktemp("harness") / "source")
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(LETTERS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def shards(source):
    run("lockstep", "convert", "--ckpt-dir", source, "--output-dir", source.parent / "shards")
    return source.parent / "shards"


def model_of(folder, **arguments):
    return LockstepLM(str(folder), **{"device": "cpu", "dtype": "float32", **arguments})


def text_of(source, ids):
    return Tokenizer.from_file(str(source / "tokenizer.json")).decode(ids, skip_special_tokens=False)


def requests(*arguments):
    return [Instance("generate_until", {}, each, 0) for each in arguments]


def test_shards_score_as_their_source_does(source, shards):
    long_text = "The_rank_of_a_tide." * 20
    first, second = model_of(source), model_of(shards)
    assert (second.eot_token_id, second.max_length) == (0, POSITIONS)
    for method, arguments in [
        ("loglikelihood", requests(("", "tide"), ("The", "_rank"), (long_text, "!"))),
        ("loglikelihood_rolling", requests((long_text,))),
        ("generate_until", requests((long_text, {"max_gen_toks": 9}))),
    ]:
        assert getattr(second, method)(arguments) == getattr(first, method)(arguments)


def test_max_length_may_be_all_of_the_models_positions(source):
    arguments = requests(("tide" * 100,))
    stated = model_of(source, max_length=POSITIONS).loglikelihood_rolling(arguments)
    assert stated == model_of(source).loglikelihood_rolling(arguments)
    assert stated != model_of(source, max_length=8).loglikelihood_rolling(arguments)


def test_generation_settings_go_by_transformers_names(source):
    model = model_of(source)
    cases = [case for case in CASES if 0 not in case["prompt"] + case["token_ids"] + case["beams"][0]]
    assert any(case["token_ids"] != case["beams"][0] for case in cases)
    for case in cases:
        prompt, length = text_of(source, case["prompt"]), len(case["prompt"])
        settings = [
            {"max_gen_toks": 12, "num_beams": 3, "min_new_tokens": 12, "early_stopping": False},
            {"max_gen_toks": 1, "max_length": length + 5},
        ]
        assert model.generate_until(requests(*[(prompt, each) for each in settings])) == [
            text_of(source, case["beams"][0]),
            text_of(source, case["token_ids"][:5]),
        ]


def test_min_new_tokens_and_min_length_hold_back_the_end_token(source):
    model = model_of(source)
    eager_to_end = {"max_gen_toks": 9, "logit_bias": {0: 100}}
    settings = [{}, {"min_new_tokens": 3}, {"min_length": 7}]
    texts = model.generate_until(requests(*[("tide", {**eager_to_end, **each}) for each in settings]))
    assert list(map(len, texts)) == [0, 3, 3]


def test_eos_token_id_replaces_the_end_token(source):
    settings = [{"logit_bias": {token: 100}, "eos_token_id": 5, "max_gen_toks": 3} for token in (5, 6)]
    texts = model_of(source).generate_until(requests(*[("tide", each) for each in settings]))
    assert texts == [LETTERS[5], LETTERS[6] * 3]


def test_a_model_without_a_tokenizer_asks_for_one():
    with pytest.raises(RuntimeError, match="name one with tokenizer="):
        model_of(FIXTURES / "gpt2")


def test_add_bos_token_puts_the_start_token_first(source):
    tide = [LETTERS.index(letter) for letter in "tide"]
    assert model_of(source).tok_encode("tide") == tide
    model = model_of(source, add_bos_token=True)
    assert model.tok_encode("tide") == model.tok_encode(END + "tide") == [0, *tide]


def test_the_command_takes_the_hf_models_arguments(tmp_path, shards):
    (tmp_path / "texts.jsonl").write_text(json.dumps({"text": "tide " * 50}) + "\n")
    task = {
        "task": "tides",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "texts.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    }
    (tmp_path / "tides.yaml").write_text(json.dumps(task))
    arguments = f"pretrained={shards},dtype=float16,revision=main,add_bos_token=False,verbose=True"
    done = subprocess.run(
        [sys.executable, "-m", "lockstep.harness", "--model", "lockstep", "--model_args", arguments]
        + ["--tasks", str(tmp_path / "tides.yaml"), "--device", "cpu", "--trust_remote_code"],
        env={**os.environ, "PYTHONPATH": str(ROOT / "python"), "HF_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "byte_perplexity" in done.stdout
    assert "in fp16" in done.stderr
