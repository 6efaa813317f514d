"""What a model's family, and the way its publisher writes the files, mean for its tokenizer."""

import itertools
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from harness import FIXTURES, jsonl, parse_jsonl, run
from transformers import AutoTokenizer

TOKENIZE = "../test-bin/tokenize"
TOKENIZERS = FIXTURES / "tokenizers"
TEXTS = [
    "the tide",
    " the tide",
    "<s>the</s> tide</s>turns",
    "IT'S 2024 e\u0301te\u0301\r\n",
    "a<|endoftext|>b",
    "",
]


def model_folder(tmp_path, kind, model_type, **settings):
    folder = shutil.copytree(TOKENIZERS / kind, tmp_path / kind)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def results_of(folder, texts):
    return parse_jsonl(run(TOKENIZE, folder, stdin=jsonl(texts)).stdout)


def encoded(folder, texts):
    return [result["ids"] for result in results_of(folder, texts)]


def end_token(folder):
    return json.loads(run(TOKENIZE, folder, "--end-token").stdout)


@pytest.mark.parametrize("kind", ["qwen2", "qwen2-vocab-merges", "bloom", "phi3", "phi4", "opt", "gemma"])
def test_published_settings_give_auto_tokenizers_ids_and_end_token(kind):
    reference = AutoTokenizer.from_pretrained(TOKENIZERS / kind)
    texts = [*TEXTS, *(f"a \n{token} \nb" for token in reference.get_added_vocab())]
    assert encoded(TOKENIZERS / kind, texts) == [reference.encode(text) for text in texts]
    assert end_token(TOKENIZERS / kind) == reference.eos_token_id


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        ("qwen2-vocab-merges", "qwen2"),
        ("qwen2-vocab-merges", "qwen3"),
        ("gemma", "gemma2"),
        ("gemma", "gemma3_text"),
    ],
)
def test_the_family_stands_in_for_a_class_that_is_not_stated(tmp_path, kind, model_type):
    folder = model_folder(tmp_path, kind, model_type)
    reference = AutoTokenizer.from_pretrained(folder)
    assert encoded(folder, TEXTS) == [reference.encode(text) for text in TEXTS]
    assert end_token(folder) == reference.eos_token_id


@pytest.mark.parametrize(
    "model_type", ["opt", "gpt_bigcode", "granite", "qwen3", "bloom", "falcon", "smollm3"]
)
def test_add_bos_token_leaves_these_families_templates_alone(tmp_path, model_type):
    folder = model_folder(tmp_path, "gpt2", model_type, add_bos_token=True, bos_token="<|endoftext|>")
    assert encoded(folder, ["the tide"]) == [AutoTokenizer.from_pretrained(folder).encode("the tide")]


# Phi-3's published files disagree in the first way.
@pytest.mark.parametrize(("kind", "legacy"), [("llama2", False), ("metaspace", True)])
@pytest.mark.parametrize("model_type", ["phi3", "mistral"])
def test_legacy_does_not_move_these_families_space_marks(tmp_path, model_type, kind, legacy):
    folder = model_folder(tmp_path, kind, model_type, tokenizer_class="LlamaTokenizer", legacy=legacy)
    reference = AutoTokenizer.from_pretrained(folder)
    assert encoded(folder, TEXTS) == [reference.encode(text) for text in TEXTS]


def test_gemmas_sentencepiece_file_needs_no_settings(tmp_path):
    folder = model_folder(tmp_path, "gemma-sentencepiece", "gemma3_text")
    own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    texts = [*TEXTS, "<start_of_turn>user\n\n     the tide<end_of_turn>\n"]
    assert encoded(folder, texts) == [own.encode(text, add_bos=True) for text in texts]
    assert end_token(folder) == own.eos_id()


@pytest.mark.parametrize(
    "pattern",
    ["[a[bc]]+", "[^a[b[c]]d]+", "[[a]^]+", "[]a[]b]]+", r"[\[a]+]", r"[a[:digit:]]+", r"[^[\s]\p{N}]{1,2}"],
)
def test_a_class_in_a_class_is_read_as_oniguruma_does(tmp_path, pattern):
    reference = tokenizers.Tokenizer.from_file(str(TOKENIZERS / "bloom" / "tokenizer.json"))
    reference.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed")
    reference.save(str(tmp_path / "tokenizer.json"))
    texts = ["".join(letters) for letters in itertools.product("abcd[]^:1 ", repeat=3)]
    assert encoded(tmp_path, texts) == [reference.encode(text).ids for text in texts]


def test_a_vocabulary_of_gemma_3s_size(tmp_path):
    content = json.loads((TOKENIZERS / "gemma" / "tokenizer.json").read_text())
    vocabulary, merges = content["model"]["vocab"], content["model"]["merges"]
    unused = [f"<unused{number}>" for number in range(6400)]
    letters = [chr(code) for code in range(0x5000, 0x5000 + 505)]
    pairs = list(itertools.product(letters, repeat=2))
    rng = random.Random(0)
    rng.shuffle(pairs)
    for token in unused + letters:
        vocabulary.setdefault(token, len(vocabulary))
    for left, right in pairs[: 262_144 - len(vocabulary)]:
        vocabulary[left + right] = len(vocabulary)
        merges.append([left, right])
    reference = tokenizers.Tokenizer.from_str(json.dumps(content))
    reference.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in unused])
    reference.add_special_tokens(["<image_soft_token>"])
    reference.save(str(tmp_path / "tokenizer.json"))

    words = [*letters * 20, *unused, *[" the tide"] * 1000]
    texts = ["".join(rng.choices(words, k=50)) for _ in range(200)]
    texts.append(reference.id_to_token(262_143) + "<image_soft_token>")
    results = results_of(tmp_path, texts)
    assert results[-1]["ids"] == [2, 262_143, 262_144]
    assert results == [{"ids": reference.encode(text).ids, "text": "<bos>" + text} for text in texts]
