"""A tokenizer's settings mean what they do to AutoTokenizer, whichever of its files states them."""

import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from harness import FIXTURES, error_of, jsonl, parse_jsonl, run
from transformers import AutoTokenizer

TOKENIZE = "../test-bin/tokenize"
TOKENIZERS = FIXTURES / "tokenizers"
GENERIC = "PreTrainedTokenizerFast"
KINDS_AND_CLASSES = [
    ("gpt2", "GPT2Tokenizer"),
    ("gpt2", GENERIC),
    ("neox", "GPTNeoXTokenizerFast"),
    ("llama3", GENERIC),
    ("llama2", "LlamaTokenizer"),
    ("llama2", GENERIC),
    ("metaspace", "LlamaTokenizerFast"),
    ("vocab-merges", "GPT2Tokenizer"),
    ("sentencepiece", "LlamaTokenizer"),
]
# Three that the vocabularies lack, and one that they have.
EXTRA_TOKENS = ["<turn>", "[tool]", "<turn>s", "the"]
WORDS = [
    *EXTRA_TOKENS,
    "<|endoftext|>",
    "<s>",
    "</s>",
    "tide",
    "a",
    "12",
    "é",
    ".",
    " ",
    " ",
    " ",
    "  ",
    "\n",
]
TEXTS = ["the rank", " the rank", "  the", "<s>the rank", "<s> the</s>rank", "a<|endoftext|>b 12", ""]


def copy_of(kind, tmp_path, **config):
    folder = shutil.copytree(TOKENIZERS / kind, tmp_path / kind)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def encoded(folder, texts):
    return [result["ids"] for result in parse_jsonl(run(TOKENIZE, folder, stdin=jsonl(texts)).stdout)]


def end_token(folder):
    return json.loads(run(TOKENIZE, folder, "--end-token").stdout)


def described(token):
    return token.__getstate__()


class ScatteredSettings:
    """Random settings for one of the fixtures, each in a random one of the files that can state it."""

    def __init__(self, rng, kind, class_name, tmp_path):
        self.rng = rng
        self.config = {"tokenizer_class": class_name}
        self.folder = copy_of(kind, tmp_path, **self.config)
        (self.folder / "added_tokens.json").unlink(missing_ok=True)
        self.has_json = (self.folder / "tokenizer.json").exists()
        self.is_sentencepiece = kind == "sentencepiece"
        self.has_decoder = rng.random() < 0.5
        self.special_tokens_map, self.added_tokens = {}, {}
        self.place_tokens()
        self.choose_flags(kind, class_name)

    def write(self):
        files = {
            "tokenizer_config.json": self.config,
            "special_tokens_map.json": self.special_tokens_map,
            "added_tokens.json": self.added_tokens,
        }
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content))

    def random_token(self, content, special):
        flags = {flag: self.rng.random() < 0.3 for flag in ("lstrip", "rstrip", "single_word", "normalized")}
        return tokenizers.AddedToken(content, special=special, **flags)

    def place_tokens(self):
        rng = self.rng
        path = self.folder / "tokenizer.json"
        if self.has_json:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        else:
            tokenizer = AutoTokenizer.from_pretrained(self.folder).backend_tokenizer
        contents = rng.sample(EXTRA_TOKENS, len(EXTRA_TOKENS))
        if self.has_json:
            tokenizer.add_tokens([self.random_token(contents.pop(), special=rng.random() < 0.5)])
            tokenizer.save(str(path))
        for content in [contents.pop() for _ in range(rng.randint(0, 2))]:
            tokenizer.add_tokens([self.random_token(content, special=rng.random() < 0.5)])
            self.added_tokens[content] = tokenizer.token_to_id(content)
        if self.has_decoder:
            tokens = tokenizer.get_added_tokens_decoder()
            self.config["added_tokens_decoder"] = {id: described(token) for id, token in tokens.items()}

        self.place_special_tokens(contents)

    def place_special_tokens(self, unused):
        rng = self.rng
        self.config["pad_token"] = None  # Only transformers 5 has a default for it, in GPT-NeoX's class.
        # A token with flags has one role, or the files would contradict each other.
        flagged = (
            self.random_token(unused.pop(), special=True) if len(unused) > 1 and rng.random() < 0.4 else None
        )
        for role in rng.sample(["bos_token", "eos_token", "pad_token", "mask_token"], rng.randint(0, 3)):
            for file in rng.sample([self.config, self.special_tokens_map], rng.randint(1, 2)):
                file[role] = rng.choice([*unused, *self.added_tokens])
        if flagged is not None:
            self.special_tokens_map["eos_token"] = described(flagged)
        if rng.random() < 0.5:
            # Beside a tokenizer.model, transformers 5 loses this list from special_tokens_map.json.
            files = [self.config] if self.is_sentencepiece else [self.config, self.special_tokens_map]
            rng.choice(files)["additional_special_tokens"] = unused

    def choose_flags(self, kind, class_name):
        """Leaves out what transformers 5 reads otherwise than the files state. Other tests cover that."""
        rng, config = self.rng, self.config
        config["split_special_tokens"] = rng.random() < 0.25
        if kind == "sentencepiece" or rng.random() < 0.7:
            config.update(add_bos_token=rng.random() < 0.5, add_eos_token=rng.random() < 0.5)
        if class_name != GENERIC and rng.random() < 0.6:
            config["add_prefix_space"] = rng.random() < 0.5
        if "Llama" in class_name:
            config["legacy"] = kind == "metaspace" and rng.random() < 0.5

    def auto_tokenizer(self):
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        # For these two classes transformers 4 obeys the flags, which 5 drops beside a tokenizer.json.
        if self.config["tokenizer_class"].startswith(("Llama", "GPTNeoX")) and "add_bos_token" in self.config:
            tokenizer.add_bos_token = self.config["add_bos_token"]
            tokenizer.add_eos_token = self.config["add_eos_token"]
        return tokenizer


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("kind", "class_name"), KINDS_AND_CLASSES)
def test_settings_in_any_file_give_auto_tokenizers_ids(tmp_path, kind, class_name, seed):
    rng = random.Random(f"{kind} {class_name} {seed}")
    settings = ScatteredSettings(rng, kind, class_name, tmp_path)
    settings.write()
    reference = settings.auto_tokenizer()
    # Only transformers 4 keeps SentencePiece's control tokens special once they have lost their roles.
    lost = {"<s>", "</s>"} - set(reference.all_special_tokens) if settings.is_sentencepiece else set()
    words = [word for word in WORDS if word not in lost]
    texts = ["".join(rng.choices(words, k=rng.randint(1, 8))) for _ in range(60)]
    found = dict(zip(texts, encoded(settings.folder, texts), strict=True))
    assert found == {text: reference.encode(text) for text in texts}
    assert end_token(settings.folder) == reference.eos_token_id


def ids_of_the_file(kind):
    reference = tokenizers.Tokenizer.from_file(str(TOKENIZERS / kind / "tokenizer.json"))
    return [reference.encode(text).ids for text in TEXTS]


# transformers 5 puts its class's own steps in place of these files' steps, and drops the added tokens that
# added_tokens_decoder lacks. transformers 4 keeps both.
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama2", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (
            "llama3",
            {"tokenizer_class": "LlamaTokenizer", "legacy": True, "bos_token": None, "eos_token": None},
        ),
        ("digits", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}),
        ("neox", {"tokenizer_class": "GPTNeoXTokenizer", "added_tokens_decoder": {}}),
    ],
    ids=str,
)
def test_a_class_does_not_replace_what_tokenizer_json_states(tmp_path, kind, config):
    assert encoded(copy_of(kind, tmp_path, **config), TEXTS) == ids_of_the_file(kind)


@pytest.mark.parametrize(
    ("kind", "class_name"), [("gpt2", GENERIC), ("gpt2", None), ("digits", "GPT2Tokenizer")]
)
def test_add_prefix_space_adds_one_space(tmp_path, kind, class_name):
    folder = copy_of(kind, tmp_path, tokenizer_class=class_name, add_prefix_space=True)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert encoded(folder, ["the 12 tides", " the 12 tides"]) == [reference.encode(" the 12 tides").ids] * 2


def test_no_prefix_space_is_neither_added_nor_taken_off(tmp_path):
    folder = copy_of("llama2", tmp_path, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    results = parse_jsonl(run(TOKENIZE, folder, stdin=jsonl(["the", " the"])).stdout)
    assert [result["text"] for result in results] == ["<s>the", "<s> the"]
    folder = copy_of("metaspace", tmp_path, add_prefix_space=False, add_bos_token=False)
    assert json.loads(run(TOKENIZE, folder, stdin='" the"\n').stdout)["text"] == " the"


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"legacy": None}], ids=str)
def test_legacy_gives_sentencepieces_own_ids(tmp_path, config):
    folder = copy_of("sentencepiece", tmp_path, tokenizer_class="LlamaTokenizer", **config)
    own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode
    wanted = [[1, *own(" the rank")], [1, *own("the"), 2, *own("rank"), 2, *own(" a")]]
    assert encoded(folder, [" the rank", "the</s>rank</s> a"]) == wanted


@pytest.mark.parametrize(("kind", "model_type"), [("gpt2", "gpt2"), ("neox", "mamba")])
def test_the_end_token_needs_no_stated_class(tmp_path, kind, model_type):
    folder = copy_of(kind, tmp_path)
    found = end_token(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert found is not None
    assert found == AutoTokenizer.from_pretrained(folder).eos_token_id


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": None},
        {"added_tokens_decoder": {"900": {"content": "<turn>"}, "700": {"content": "[tool]"}}},
        {"eos_token": {"__type": "AddedToken", "content": "<turn>", "lstrip": True}},
        {"extra_special_tokens": ["<turn>", "[tool]"]},
        {"extra_special_tokens": {"tool_token": "[tool]"}, "pad_token": "<turn>"},
        {"tool_token": "[tool]", "pad_token": "<turn>"},
    ],
    ids=str,
)
def test_rarer_ways_to_state_a_token(tmp_path, config):
    folder = copy_of("gpt2", tmp_path, tokenizer_class="GPT2Tokenizer", **config)
    reference = AutoTokenizer.from_pretrained(folder)
    assert encoded(folder, ["a <turn>[tool]"]) == [reference.encode("a <turn>[tool]")]
    assert end_token(folder) == reference.eos_token_id


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"legacy": "no"}', 'expected true or false for "legacy"; found "no"'),
        ("tokenizer_config.json", '{"fast_tokenizer_files": ["tokenizer.4.json"]}', "fast_tokenizer_files"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"-1": {}}}', "expected a token id"),
        ("special_tokens_map.json", '{"additional_special_tokens": [1]}', "for a special token; found 1"),
        ("added_tokens.json", "[]", "expected an object; found []"),
    ],
)
def test_a_broken_setting_is_refused_with_its_own_file(tmp_path, name, content, message):
    path = copy_of("gpt2", tmp_path) / name
    path.write_text(content)
    error = error_of(TOKENIZE, path.parent)
    assert error.startswith(str(path))
    assert message in error


def test_a_link_to_lost_settings_is_an_error(tmp_path):
    path = copy_of("gpt2", tmp_path) / "added_tokens.json"
    path.symlink_to(tmp_path / "lost")
    assert "added_tokens.json" in error_of(TOKENIZE, path.parent)
