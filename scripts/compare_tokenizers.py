#!/usr/bin/env python3
"""Compares Lockstep's ids and decoded text with Hugging Face's on varied strings.

Needs a build with tests, and the tokenizers, transformers and sentencepiece packages. Example:
    scripts/compare_tokenizers.py openai-community/gpt2 tests/fixtures/tokenizers/*/
"""

import argparse
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import sentencepiece
import tokenizers
import transformers

ROOT = Path(__file__).resolve().parents[1]

PHRASES = [
    "The tide turns twice a day, and the harbour master writes each turn in her book.",
    "I'm sure they've said we'll go; he'd rather not, and IT'S LATE, isn't it?",
    "On 2024-02-29 the bill was $1,234,567.89 (up 12.5%), or 0x1F and 3e-7.",
    "def mean(values):\n    total = sum(values)\n\n\treturn total / len(values)  # floats\r\n",
    "https://example.org/a_b?c=d&e=%20#top user@example.org C:\\temp\\file.txt",
    "Über die Straße läuft ein Bär. Où est l'été? ¿Qué año? Tiếng Việt có dấu.",
    "Прилив приходит дважды в день. Η παλίρροια έρχεται.",
    "潮水每天涨落两次。潮は一日に二回、満ちます。조수는 하루에 두 번 바뀐다.",
    "المد يأتي مرتين ١٢٣ הגאות באה ज्वार दिन में दो बार आता है ๑๒๓ น้ำขึ้น",
    "🙂 👩‍👩‍👧‍👦 🇳🇴 👍🏽 ❤️ ½ Ⅷ ² ﬁ ™ “quoted” — … ▁marked▁ <0x41>",
    "e\u0301 a\u0307\u0323 \u212b \u1112\u1161\u11ab \u0958 \u0344 \u0f73 o\u031b\u0309",
]
SPACES = ["", " ", " ", "  ", "     ", " " * 27, "\n", "\n\n", "\r\n", "\t", " \n "]
SPACES += list("\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u3000\ufeff")
# Blocks that have not changed since Unicode 14, on which the two sides' tables agree.
BLOCKS = [(0, 0x7F), (0x80, 0x24F), (0x300, 0x52F), (0x900, 0x97F), (0x1100, 0x11A6), (0x1E00, 0x2064)]
BLOCKS += [(0x2100, 0x27FF), (0x3000, 0x30FF), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0x1F300, 0x1F64F)]


def varied_strings(count: int, added_tokens: list[str], seed: int = 0) -> list[str]:
    """Prose, code, many scripts, odd spaces and random characters, with added tokens in among them."""
    rng = random.Random(seed)

    def fragment() -> str:
        kind = rng.random()
        if kind < 0.4:
            phrase = rng.choice(PHRASES)
            start = rng.randrange(len(phrase))
            return phrase[start : start + rng.randint(1, 30)]
        if kind < 0.65:
            return rng.choice(SPACES)
        if kind < 0.8 and added_tokens:
            token = rng.choice(added_tokens)
            return token if rng.random() < 0.85 else token[:-1]
        if kind < 0.87:
            return rng.choice("a1.=-'") * rng.randint(2, 20)
        first, last = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 5)))

    fixed = ["", " ", *PHRASES]
    fixed += [f"{gap}{token}{gap}word" for token in added_tokens[:6] for gap in ("", " ", "\n")]
    mixed = ("".join(fragment() for _ in range(rng.randint(1, 9))) for _ in range(count - len(fixed)))
    return [*fixed, *mixed]


def reference_for(folder: Path) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer


def is_legacy_sentencepiece(folder: Path) -> bool:
    if (folder / "tokenizer.json").exists() or not (folder / "tokenizer.model").exists():
        return False
    config = folder / "tokenizer_config.json"
    return not config.exists() or json.loads(config.read_bytes()).get("legacy") is not False


def sentencepiece_ids(
    folder: Path, reference: tokenizers.Tokenizer, added: list[str], text: str
) -> list[int]:
    """What `legacy` means. transformers 5 differs from it on text that begins with a space."""
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = reference.encode("").ids
    longest_first = sorted(added, key=len, reverse=True)
    for piece in re.split(f"({'|'.join(map(re.escape, longest_first))})", text):
        ids += (
            reference.encode(piece, add_special_tokens=False).ids if piece in added else model.encode(piece)
        )
    return ids


def reference_cases(folder: Path, count: int) -> list[dict]:
    reference = reference_for(folder)
    added = [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]
    legacy = is_legacy_sentencepiece(folder)
    cases = []
    for text in varied_strings(count, added):
        ids = sentencepiece_ids(folder, reference, added, text) if legacy else reference.encode(text).ids
        cases.append({"input": text, "ids": ids, "text": reference.decode(ids, skip_special_tokens=False)})
    return cases


def count_differences(program: Path, model: str, count: int) -> int:
    folder = Path(model)
    if not folder.is_dir():
        files = ["tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "config.json"]
        folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    cases = reference_cases(folder, count)
    lines = "".join(json.dumps(case["input"]) + "\n" for case in cases)
    done = subprocess.run([program, folder], input=lines.encode(), capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr.decode())
    results = [json.loads(line) for line in done.stdout.splitlines()]
    wrong = {
        key: [(case, ours) for case, ours in zip(cases, results, strict=True) if case[key] != ours[key]]
        for key in ("ids", "text")
    }
    counts = f"{len(wrong['ids'])} differ in ids and {len(wrong['text'])} in text"
    print(f"{model}: of {len(cases)} strings, {counts}; {done.stderr.decode().strip()}")
    for key, pairs in wrong.items():
        for case, ours in sorted(pairs, key=lambda pair: len(pair[0]["input"]))[:3]:
            print(f"  {case['input']!a}: expected {case[key]!a}, found {ours[key]!a}")
    return sum(map(len, wrong.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="folders or hub names")
    parser.add_argument("--count", type=int, default=10_000, help="strings for each model")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    program = arguments.build / "test-bin" / "tokenize"
    differences = sum(count_differences(program, model, arguments.count) for model in arguments.models)
    sys.exit(1 if differences else 0)


if __name__ == "__main__":
    main()
