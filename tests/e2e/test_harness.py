"""The model for lm-evaluation-harness, against what transformers gave for the fixtures."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from chat_models import EOS, ids_of, make_tokenizer, template, user, write_model
from checkpoint_files import edit_json
from harness import BUILD, ENVIRONMENT, FIXTURES, ROOT, expected, generate, run
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path.insert(0, str(ROOT / "python"))
from lockstep import LockstepWarning  # noqa: E402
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


def test_an_adapter_scores_alike_however_it_is_named(source, tmp_path):
    adapter = shutil.copytree(FIXTURES / "adapters/gpt2", tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(source))
    asked = requests(("The", "_rank"))
    by_peft, by_itself = model_of(source, peft=str(adapter)), model_of(adapter)
    assert by_itself.max_length == POSITIONS
    assert (
        by_peft.loglikelihood(asked)
        == by_itself.loglikelihood(asked)
        != model_of(source).loglikelihood(asked)
    )


def test_scores_are_transformers_and_fill_the_cache_as_they_come(source, tmp_path):
    model = model_of(source)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    cases = [
        case for case in CASES if not {0, 95, 96, 97} & {*case["prompt"], *case["token_ids"]}
    ]  # No end or space.
    pairs = [
        (text_of(source, case["prompt"]), text_of(source, case["token_ids"][:size]))
        for size in (12, 1)
        for case in cases
    ]
    scores = model.loglikelihood(
        requests(*pairs)
    )  # Not through `cached`, which would store them all at the end.
    assert len(cases) > 1 and all(is_greedy for _, is_greedy in scores)
    assert [score for score, _ in scores] == pytest.approx(
        [sum(case["token_logprobs"][:size]) for size in (12, 1) for case in cases], abs=1e-3
    )
    rolling, texts = requests(("tide" * 50,), ("",)), requests(("tide", {"max_gen_toks": 3}))
    others = model.loglikelihood_rolling(rolling), model.generate_until(texts)
    model._pipeline.close()
    assert cached.loglikelihood(requests(*pairs)) == scores
    assert (cached.loglikelihood_rolling(rolling), cached.generate_until(texts)) == others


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


def run_command(tmp_path, task, documents, *flags):
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    files = {"data_files": {"test": str(tmp_path / "texts.jsonl")}}
    task = {"task": "tides", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **task}
    (tmp_path / "tides.yaml").write_text(json.dumps(task))
    done = subprocess.run(
        [sys.executable, "-m", "lockstep.harness", "--model", "lockstep", "--device", "cpu"]
        + ["--tasks", str(tmp_path / "tides.yaml"), *map(str, flags)],
        env={**os.environ, "PYTHONPATH": str(ROOT / "python"), "HF_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_command_takes_the_hf_models_arguments(tmp_path, shards):
    task = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    arguments = f"pretrained={shards},dtype=float16,revision=main,add_bos_token=False,verbose=True"
    done = run_command(
        tmp_path, task, [{"text": "tide " * 50}], "--model_args", arguments, "--trust_remote_code"
    )
    assert "byte_perplexity" in done.stdout
    assert "in fp16" in done.stderr


def test_the_command_applies_the_chat_template(tmp_path):
    tokenizer = make_tokenizer()
    model = write_model(tmp_path / "m", tokenizer, template("brackets"))
    task = {
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": ["ebb", "flow"],
        "doc_to_target": 0,
    }
    flags = [
        "--apply_chat_template",
        "--system_instruction",
        "Be brief.",
        "--log_samples",
        "--output_path",
        tmp_path,
    ]
    run_command(
        tmp_path, task, [{"q": "Tides?"}], "--model_args", f"pretrained={model},dtype=float32", *flags
    )
    [samples] = tmp_path.glob("*/samples_tides_*.jsonl")
    scores = [float(score) for score, _ in json.loads(samples.read_text())["filtered_resps"]]

    chat = {
        "messages": [{"role": "system", "content": "Be brief."}, user("Tides?")],
        "return_token_ids": True,
    }
    prompt = generate(model, [chat], "--max-tokens", 0)[0]["prompt_token_ids"]
    answers = [{"prompt": prompt + ids_of(tokenizer, answer)} for answer in task["doc_to_choice"]]
    results = generate(model, answers, "--max-tokens", 0, "--prompt-logprobs", 0)
    assert scores == pytest.approx([sum(result["prompt_logprobs"][len(prompt) :]) for result in results])


def test_generating_after_the_chat_template_equals_a_chat(tmp_path):
    folder = write_model(tmp_path / "m", make_tokenizer(), template("thinking"))
    model = model_of(folder, enable_thinking=False, add_bos_token=False)
    context = model.apply_chat_template([user("Tides?")])
    assert context.endswith(f"Tides?{EOS}\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    chat = {"messages": [user("Tides?")], "chat_template_kwargs": {"enable_thinking": False}}
    [result] = generate(folder, [chat], "--max-tokens", 9, "--temperature", 0)
    assert model.generate_until(requests((context, {"max_gen_toks": 9}))) == [
        result["choices"][0]["message"]["content"]
    ]
    begun = [user("Tides?"), {"role": "assistant", "content": "Because"}]
    assert model.apply_chat_template(begun, add_generation_prompt=False).endswith("assistant\nBecause")


def test_a_template_that_refuses_a_system_message_or_is_missing(tmp_path, source):
    refusing = "{{ raise_exception('no') if messages[0].role == 'system' else messages[0].content }}"
    messages = [{"role": "system", "content": "Be brief."}, user("Tides?")]
    with pytest.warns(LockstepWarning, match="refuses a system message"):
        assert (
            model_of(write_model(tmp_path / "m", make_tokenizer(), refusing)).apply_chat_template(messages)
            == "Tides?"
        )
    with pytest.raises(RuntimeError, match="has no chat template"):
        model_of(source).apply_chat_template(messages)
