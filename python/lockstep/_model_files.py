"""Finds and reads the small files of a checkpoint."""

import configparser
import json
from pathlib import Path
from typing import Any

from lockstep import _hub

MANIFEST = "lockstep.json"
# Of a checkpoint that does not record them: FasterTransformer's GPT-J and GPT-NeoX, and mesh-transformer-jax.
USUAL_POSITIONS = 2048
# The config of Gemma 3's text model states only what differs from its defaults.
GEMMA3_POSITIONS = 131072


def _folder_with(model: Path, *patterns: str) -> Path | None:
    folders = [model, *sorted(model.glob("*-gpu"))]
    return next((folder for folder in folders for pattern in patterns if any(folder.glob(pattern))), None)


def _folder_of(model: str, revision: str | None) -> Path:
    """For a hub name, only the config and the tokenizer are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    return _hub.text_files(model, revision or "main")


def _base_of(folder: Path) -> Path:
    """For an adapter, the folder of the model that it was trained on. Any other folder as it is."""
    adapter = folder / _hub.ADAPTER_CONFIG
    if not adapter.exists() or _folder_with(folder, MANIFEST, "*.index.json", "model.*", "pytorch_model.bin"):
        return folder
    config = json.loads(adapter.read_bytes())
    return _folder_of(config["base_model_name_or_path"], config.get("revision"))


def has_own_tokenizer(adapter: str) -> bool:
    folder = _folder_of(adapter, None)
    return any((folder / name).exists() for name in _hub.TOKENIZERS)


def text_files_of(model: str, revision: str | None) -> Path:
    """The folder with a model's tokenizer, if it has one."""
    folder = _folder_of(model, revision)
    if not has_own_tokenizer(str(folder)):
        folder = _base_of(folder)
    return _folder_with(folder, "tokenizer*", "vocab.json") or folder


def manifest_of(model: Path) -> dict[str, Any]:
    """What `lockstep convert` recorded of the source of these shards. Empty for any other checkpoint."""
    folder = _folder_with(model, MANIFEST)
    return json.loads((folder / MANIFEST).read_bytes())["content"] if folder else {}


def positions_of(model: str, revision: str | None) -> int | None:
    """How many tokens the model's files say that it holds. None for one without a limit, such as Mamba."""
    folder = _folder_with(_base_of(_folder_of(model, revision)), MANIFEST, "config.json", "config.ini")
    if folder is None:
        return USUAL_POSITIONS
    if (folder / MANIFEST).exists():
        config = manifest_of(folder)["config"]
    elif (folder / "config.json").exists():
        config = json.loads((folder / "config.json").read_bytes())
    else:
        ini = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#", ";"))
        ini.read(folder / "config.ini", encoding="utf-8-sig")
        config = dict(ini["gpt"]) if "gpt" in ini else {}
    text_config = config.get("text_config") or config
    for key in ("n_positions", "max_position_embeddings", "max_pos_seq_len", "seq_length"):
        if text_config.get(key):
            return int(text_config[key])
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        return GEMMA3_POSITIONS
    recurrent = "mamba" in config.get("model_type", "") or "d_model" in config
    return None if recurrent else USUAL_POSITIONS
