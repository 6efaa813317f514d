#!/usr/bin/env python3
"""Trains one small tokenizer of each supported kind, and records Hugging Face's ids for the tests.

Needs the tokenizers, transformers, sentencepiece and protobuf packages.
"""

import io
import json
import shutil
from pathlib import Path
from typing import Any

import sentencepiece
from compare_tokenizers import PHRASES, ROOT, reference_cases
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

FIXTURES = ROOT / "tests" / "fixtures" / "tokenizers"
CORPUS = [*PHRASES, "aaaaaaaa 11111111 ........ ======== " + " " * 12 + "\n\n\n"] * 3
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}*{SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}+{SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM_WORDS = r" ?[^(\s|[.,!?…。，、।۔،])]+"
GEMMA_SYMBOLS = ["<start_of_turn>", "<end_of_turn>", "<mask>", "\n", "\n\n", "▁▁", "▁▁▁", "<s>", "</s>"]


def byte_level(*steps: pre.PreTokenizer, ignore_merges: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = steps[0] if len(steps) == 1 else pre.Sequence(list(steps))
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"])
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def marked_spaces(byte_fallback: bool) -> Tokenizer:
    """A vocabulary in the manner of SentencePiece, with neither normalizer nor pre-tokenizer yet."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre.Metaspace()
    first = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256 if byte_fallback else 0)]
    trainer = trainers.BpeTrainer(vocab_size=len(first) + 400, special_tokens=first)
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback)
    )
    tokenizer.add_special_tokens(first[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def json_kinds() -> dict[str, Tokenizer]:
    words = pre.ByteLevel(add_prefix_space=False)
    only_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    kinds = {
        "gpt2": byte_level(words),
        "neox": byte_level(words),
        "digits": byte_level(pre.Digits(individual_digits=True), words),
        "falcon": byte_level(
            pre.Punctuation("contiguous"),
            words,
            pre.Digits(),
            pre.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
        ),
        "llama3": byte_level(pre.Split(Regex(LLAMA3_WORDS), "isolated"), only_bytes, ignore_merges=True),
        "flags": byte_level(
            pre.Split("=", "removed"),
            pre.Split(".", "merged_with_previous"),
            pre.Split(Regex("[^-]"), "merged_with_next", invert=True),
            pre.ByteLevel(add_prefix_space=True),
        ),
        "llama2": marked_spaces(byte_fallback=True),
        "metaspace": marked_spaces(byte_fallback=True),
        "unknown": marked_spaces(byte_fallback=False),
    }
    kinds["neox"].normalizer = normalizers.NFC()
    kinds["neox"].add_tokens([" " * count for count in (5, 4, 3, 2)])

    # Without some merges, only ignore_merges reaches the tokens that they made.
    llama3 = json.loads(kinds["llama3"].to_str())
    del llama3["model"]["merges"][::5]
    kinds["llama3"] = Tokenizer.from_str(json.dumps(llama3))
    template = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    kinds["llama3"].post_processor = processors.Sequence([processors.ByteLevel(), template])

    kinds["flags"].add_special_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    kinds["flags"].add_tokens([AddedToken("word1", single_word=True), "<left><right>", "<le"])
    kinds["flags"].post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    kinds["llama2"].normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    kinds["llama2"].add_tokens(["<normalized>"])
    kinds["metaspace"].pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    kinds["unknown"].pre_tokenizer = pre.Metaspace(prepend_scheme="always", split=True)
    return kinds


def cut_by(split: pre.Split, special: list[str], ignore_merges: bool = False) -> Tokenizer:
    """Trained on uncut text, so that its merges span words, and a missing cut changes the ids."""
    only_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = byte_level(only_bytes, ignore_merges=ignore_merges)
    tokenizer.pre_tokenizer = pre.Sequence([split, only_bytes])
    tokenizer.add_special_tokens(special)
    return tokenizer


def new_folder(kind: str) -> Path:
    (FIXTURES / kind).mkdir(parents=True)
    return FIXTURES / kind


def write_vocab_and_merges(tokenizer: Tokenizer) -> None:
    folder = new_folder("vocab-merges")
    tokenizer.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<|extra|>": tokenizer.get_vocab_size()}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))


def trained_sentencepiece(**options: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=650,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def write_sentencepiece() -> None:
    model = trained_sentencepiece()
    for kind, legacy in (("sentencepiece", False), ("sentencepiece-legacy", True)):
        folder = new_folder(kind)
        (folder / "tokenizer.model").write_bytes(model)
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def family_folder(kind: str, model_type: str, settings: dict, tokenizer: Tokenizer | None = None) -> Path:
    folder = new_folder(kind)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return folder


def described_tokens(tokenizer: Tokenizer) -> dict:
    tokens = sorted(tokenizer.get_added_tokens_decoder().items())
    return {"added_tokens_decoder": {id: token.__getstate__() for id, token in tokens}}


def write_qwen2() -> None:
    qwen = cut_by(pre.Split(Regex(QWEN2_WORDS), "isolated"), ["<|im_start|>", "<|im_end|>"])
    qwen.normalizer = normalizers.NFC()
    qwen.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    settings = {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "add_prefix_space": False}
    settings |= {"bos_token": None, "eos_token": "<|im_end|>", "unk_token": None, **described_tokens(qwen)}
    family_folder("qwen2", "qwen2", settings, qwen)
    qwen.model.save(str(family_folder("qwen2-vocab-merges", "qwen2", settings)))


def write_mistral_and_bloom() -> None:
    tekken = cut_by(pre.Split(Regex(TEKKEN_WORDS), "isolated"), ["<unk>", "<s>", "</s>", "[INST]"], True)
    start = [("<s>", tekken.token_to_id("<s>"))]
    tekken.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "add_prefix_space": None}
    family_folder("tekken", "mistral", {**settings, "legacy": True}, tekken)

    bloom = cut_by(pre.Split(Regex(BLOOM_WORDS), "isolated"), ["<unk>", "<s>", "</s>", "<pad>"])
    family_folder("bloom", "bloom", {"tokenizer_class": "BloomTokenizerFast", "eos_token": "</s>"}, bloom)


def write_phi() -> None:
    phi3 = marked_spaces(byte_fallback=True)
    phi3.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    phi3.post_processor = processors.TemplateProcessing("$A")
    turns = [AddedToken(token, rstrip=True) for token in ("<|user|>", "<|end|>")]
    phi3.add_special_tokens(["<|endoftext|>", *turns])
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "legacy": False}
    family_folder("phi3", "phi3", {**settings, "eos_token": "<|endoftext|>", **described_tokens(phi3)}, phi3)

    phi4 = cut_by(pre.Split(Regex(LLAMA3_WORDS), "removed", invert=True), [])
    phi4.add_special_tokens([AddedToken(t, lstrip=True, rstrip=True) for t in ("<|im_start|>", "<|im_end|>")])
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False, "eos_token": "<|im_end|>"}
    family_folder("phi4", "phi3", {**settings, **described_tokens(phi4)}, phi4)


def write_opt(tokenizer: Tokenizer) -> None:
    """OPT states no class, and writes its special tokens as objects."""
    names = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    objects = {
        role: {"content": name, "normalized": True, "__type": "AddedToken"} for role, name in names.items()
    }
    folder = family_folder("opt", "opt", {"add_bos_token": True, "add_prefix_space": False, **objects})
    tokenizer.model.save(str(folder))
    (folder / "special_tokens_map.json").write_text(json.dumps(names))
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *json.loads((folder / "vocab.json").read_bytes())]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary, ensure_ascii=False, separators=(",", ":")))


def write_gemma() -> None:
    special = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>"}
    proto = trained_sentencepiece(
        add_dummy_prefix=False,
        user_defined_symbols=GEMMA_SYMBOLS,
        **{f"{role}_id": id for id, role in enumerate(special)},
        **{f"{role}_piece": piece for role, piece in special.items()},
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocabulary = {model.id_to_piece(id): id for id in range(len(model))}
    halves = [(piece[:cut], piece[cut:]) for piece in vocabulary for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]

    gemma = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    gemma.normalizer = normalizers.Replace(" ", "▁")
    gemma.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    gemma.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    gemma.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    gemma.add_special_tokens([*special.values(), *GEMMA_SYMBOLS[:2]])
    gemma.add_tokens([AddedToken(symbol, normalized=False) for symbol in GEMMA_SYMBOLS[2:]])
    settings = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, **described_tokens(gemma)}
    family_folder("gemma", "gemma3_text", settings, gemma)
    (family_folder("gemma-sentencepiece", "gemma2", settings) / "tokenizer.model").write_bytes(proto)


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    kinds = json_kinds()
    for kind, tokenizer in kinds.items():
        tokenizer.save(str(new_folder(kind) / "tokenizer.json"), pretty=False)
    write_vocab_and_merges(kinds["gpt2"])
    write_sentencepiece()
    write_qwen2()
    write_mistral_and_bloom()
    write_phi()
    write_opt(kinds["gpt2"])
    write_gemma()
    for folder in FIXTURES.iterdir():
        lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in reference_cases(folder, 100)]
        (folder / "expected.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
