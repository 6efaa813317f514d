"""Tiny models made on the spot, with tokenizers and templates like those of chat models."""

import json

import numpy as np
from harness import FIXTURES
from safetensors.numpy import save_file
from tokenizers import Tokenizer

TEMPLATES = FIXTURES / "chat_templates"
BOS, EOS = "<|begin|>", "<|im_end|>"
SPECIAL = [
    *[BOS, EOS, "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"],
    *["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]"],
    *["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"],
]
# Added but not special, as in Qwen's and DeepSeek's tokenizers.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OTHER_ADDED = ["<tool_response>", "</tool_response>", "<｜User｜>", "<table>"]
WIDTH = 64
PADDING = 37  # Rows past the tokenizer's last id.

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Météo <today>",
        "parameters": {
            "type": "object",
            "properties": {"unit": {"enum": ["°C", "°F"]}, "city": {"type": "string", "maxLength": 12}},
            "required": ["unit", "city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def user(content):
    return {"role": "user", "content": content}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def make_tokenizer(kind="llama3", tags="added"):
    """`tags` says what TAGS are: "added", "special", or "text" for no tokens of their own."""
    tokenizer = Tokenizer.from_file(str(FIXTURES / "tokenizers" / kind / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL + (TAGS if tags == "special" else []))
    tokenizer.add_tokens(OTHER_ADDED + (TAGS if tags == "added" else []))
    return tokenizer


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def write_model(folder, tokenizer, chat_template=None, script=None, positions=1024):
    """A GPT-2 with random weights; or, with a `script`, one whose likeliest token at place p is script[p]."""
    rng = np.random.default_rng(0)
    vocab = tokenizer.get_vocab_size() + PADDING
    layer = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    scale = 0 if script else 0.1
    tensors = {"wte.weight": scale * 5 * rng.normal(size=(vocab, WIDTH))}
    for name, (inputs, outputs) in layer.items():
        tensors[f"h.0.{name}.weight"] = scale * rng.normal(size=(inputs * WIDTH, outputs * WIDTH))
        tensors[f"h.0.{name}.bias"] = np.zeros(outputs * WIDTH)
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = np.ones(WIDTH), np.zeros(WIDTH)
    head = rng.choice([-1.0, 1.0], size=(vocab, WIDTH))
    if script:
        positions = len(script) + 64
        tensors["wpe.weight"] = head[[*script[1:], *[tokenizer.token_to_id(EOS)] * 65]]
    else:
        tensors["wpe.weight"] = rng.normal(size=(positions, WIDTH))
    tensors = {f"transformer.{name}": tensor for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = head * (1 if script else 0.2)

    folder.mkdir()
    save_file(
        {name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": positions}
    config.update(vocab_size=vocab, tie_word_embeddings=False)
    config.update(bos_token_id=tokenizer.token_to_id(BOS), eos_token_id=tokenizer.token_to_id(EOS))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template)
    return folder


def message_of(result):
    return result["choices"][0]["message"]


def error_in(result):
    return result["error"]["message"]
