"""Runs a transformers model's weights in llama.cpp, through the C interface of llama-cpp-python."""

import ctypes
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "mamba": gguf.MODEL_ARCH.MAMBA,
    "mamba2": gguf.MODEL_ARCH.MAMBA2,
}
LIKE_LLAMA = ("llama", "qwen3", "gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_5_text")
FILE_TYPES = {
    "bf16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    "Q4_K_M": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M,
}


def describe(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 1 << 20))
    writer.add_head_count(getattr(config, "num_attention_heads", 0))
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    elif config.model_type in LIKE_LLAMA:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_freq_base(
            config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]
        )
        if config.model_type == "gemma3_text":
            writer.add_sliding_window(config.sliding_window)
    else:
        writer.add_feed_forward_length(0)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
        writer.add_ssm_conv_kernel(config.conv_kernel)
        writer.add_ssm_inner_size(config.expand * config.hidden_size)
        writer.add_ssm_state_size(config.state_size)
        if config.model_type == "mamba2":
            writer.add_ssm_time_step_rank(config.num_heads)
            writer.add_ssm_group_count(config.n_groups)
        else:
            writer.add_ssm_time_step_rank(config.time_step_rank)


def rearrange(name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    """A tensor as llama.cpp stores it."""
    if config.model_type == "gemma3_text" and name.endswith("norm.weight"):
        return tensor + 1
    if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        # Its rotary pairs are adjacent.
        return (
            tensor.reshape(-1, 2, config.head_dim // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        )
    if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
        return tensor.T
    if name.endswith("conv1d.weight"):
        return tensor.squeeze(1)
    if name.endswith("A_log"):
        return -tensor.exp().reshape(len(tensor), -1)
    if config.model_type == "mamba2" and name.endswith("mixer.D"):
        return tensor[:, None]
    if name.endswith("mixer.norm.weight"):
        return tensor.reshape(config.n_groups, -1)
    return tensor


def quantize(source: Path, file_type: str) -> None:
    """Writes <file type>.gguf beside `source`."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = FILE_TYPES[file_type]
    target = source.with_name(f"{file_type}.gguf")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not write {target}")


def write_files(model: Any, folder: Path, file_types: Sequence[str]) -> None:
    """Writes <file type>.gguf for each, with llama.cpp's own quantizer."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    source = folder / "fp32.gguf"
    writer = gguf.GGUFWriter(source, gguf.MODEL_ARCH_NAMES[architecture])
    describe(writer, config)
    for name, tensor in model.named_parameters():
        stored_name = names.get_name(
            name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias")
        )
        writer.add_tensor(stored_name, rearrange(name, tensor.detach().float(), config).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for file_type in file_types:
        quantize(source, file_type)
    source.unlink()


class LlamaCpp:
    """A model with room for `batch` sequences of `length` tokens. Use it in a `with` statement."""

    def __init__(self, path: Path, batch: int, length: int, threads: int, flash_attention: bool) -> None:
        llama_cpp.set_verbose(False)
        llama_cpp.llama_backend_init()
        if platform.machine() == "x86_64" and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
            raise RuntimeError("this llama.cpp was built without AVX2; install llama-cpp-python from source")
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = batch * -(-length // 256) * 256
        options.n_seq_max = batch
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def __enter__(self) -> "LlamaCpp":
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def forward(
        self, sequences: Sequence[Sequence[int]], position: int, all_logits: bool = False
    ) -> np.ndarray:
        """The logits of each sequence's last token, or of every token. Position 0 starts afresh."""
        if position == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        row = 0
        for index, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                batch.token[row] = token
                batch.pos[row] = position + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = index
                batch.logits[row] = all_logits or offset == len(tokens) - 1
                row += 1
        batch.n_tokens = row
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        shape = (row if all_logits else len(sequences), self.vocab)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)
