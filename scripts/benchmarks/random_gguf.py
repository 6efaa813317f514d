"""Writes llama.cpp's files for a shape straight from random bits, with one tensor in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import llama_cpp_peer
import numpy as np

ARCHITECTURES = {
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}
F32 = gguf.GGMLQuantizationType.F32
BF16 = gguf.GGMLQuantizationType.BF16
MXFP4 = gguf.GGMLQuantizationType.MXFP4


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: Any = F32
    fill: float | None = None  # Random if there is none.

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", (width,), fill=1)


def linear(name: str, *shape: int, type: Any = BF16, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", shape, type)
    if bias:
        yield Tensor(f"{name}.bias", shape[:-1], fill=0)


def attention(block: str, config: Any) -> Iterator[Tensor]:
    hidden, bias = config.hidden_size, config.attention_bias
    queries = config.num_attention_heads * config.head_dim
    gates = queries if config.model_type == "qwen3_5_text" else 0
    yield from linear(f"{block}.attn_q", queries + gates, hidden, bias=bias)
    for name in ("attn_k", "attn_v"):
        yield from linear(f"{block}.{name}", config.num_key_value_heads * config.head_dim, hidden, bias=bias)
    yield from linear(f"{block}.attn_output", hidden, queries, bias=bias)
    if config.model_type == "gpt_oss":
        yield Tensor(f"{block}.attn_sinks.weight", (config.num_attention_heads,), fill=0)
    else:
        yield norm(f"{block}.attn_q_norm", config.head_dim)
        yield norm(f"{block}.attn_k_norm", config.head_dim)


def delta_net(block: str, config: Any) -> Iterator[Tensor]:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    yield from linear(f"{block}.attn_qkv", channels, hidden)
    yield from linear(f"{block}.attn_gate", values, hidden)
    yield from linear(f"{block}.ssm_alpha", heads, hidden)
    yield from linear(f"{block}.ssm_beta", heads, hidden)
    yield from linear(f"{block}.ssm_conv1d", channels, config.linear_conv_kernel_dim, type=F32)
    # A slow decay keeps the state clear of denormal numbers.
    yield Tensor(f"{block}.ssm_a", (heads,), fill=-0.05)
    yield Tensor(f"{block}.ssm_dt.bias", (heads,), fill=0)
    yield norm(f"{block}.ssm_norm", config.linear_value_head_dim)
    yield from linear(f"{block}.ssm_out", hidden, values)


def expert_width(config: Any) -> int:
    return config.intermediate_size if config.model_type == "gpt_oss" else config.moe_intermediate_size


def experts(block: str, config: Any) -> Iterator[Tensor]:
    count, hidden, width = config.num_local_experts, config.hidden_size, expert_width(config)
    type, bias = (MXFP4, True) if config.model_type == "gpt_oss" else (BF16, False)
    yield from linear(f"{block}.ffn_gate_inp", count, hidden, type=F32, bias=bias)
    yield from linear(f"{block}.ffn_gate_exps", count, width, hidden, type=type, bias=bias)
    yield from linear(f"{block}.ffn_up_exps", count, width, hidden, type=type, bias=bias)
    yield from linear(f"{block}.ffn_down_exps", count, hidden, width, type=type, bias=bias)


def mlp(block: str, config: Any) -> Iterator[Tensor]:
    yield from linear(f"{block}.ffn_gate", config.intermediate_size, config.hidden_size)
    yield from linear(f"{block}.ffn_up", config.intermediate_size, config.hidden_size)
    yield from linear(f"{block}.ffn_down", config.hidden_size, config.intermediate_size)


def tensors(config: Any) -> Iterator[Tensor]:
    hidden, hybrid = config.hidden_size, config.model_type == "qwen3_5_text"
    yield from linear("token_embd", config.vocab_size, hidden)
    for layer in range(config.num_hidden_layers):
        block = f"blk.{layer}"
        recurrent = hybrid and config.layer_types[layer] == "linear_attention"
        yield norm(f"{block}.attn_norm", hidden)
        yield from (delta_net if recurrent else attention)(block, config)
        yield norm(f"{block}.{'ffn' if config.model_type == 'qwen3_moe' else 'post_attention'}_norm", hidden)
        yield from (mlp if hybrid else experts)(block, config)
    yield norm("output_norm", hidden)
    if not config.tie_word_embeddings:
        yield from linear("output", config.vocab_size, hidden)


def contents(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Random signs and fractions under one exponent.

    Embeddings are about 1 and each product shrinks its input. So a token outweighs attention's average,
    which is alike for all tokens and would send them to the same experts.
    """
    if tensor.fill is not None:
        return np.full(tensor.shape, tensor.fill, np.float32)
    exponent = 127 if tensor.name == "token_embd.weight" else 126 - math.ceil(math.log2(tensor.shape[-1]) / 2)
    size = math.prod(tensor.byte_shape)
    data = random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    if tensor.type == MXFP4:
        # A block starts with its scale, and its values are about 3.
        data[:: gguf.GGML_QUANT_SIZES[MXFP4][1]] = exponent - 1
    else:
        words, fraction_bits = (
            (data.view(np.uint16), 7) if tensor.type == BF16 else (data.view(np.uint32), 23)
        )
        words &= ~words.dtype.type(0xFF << fraction_bits)
        words |= words.dtype.type(exponent << fraction_bits)
    return data


def describe(writer: Any, config: Any) -> None:
    llama_cpp_peer.describe(writer, config)
    rope = config.rope_parameters
    if config.model_type == "qwen3_5_text":
        writer.add_rope_dimension_count(int(config.head_dim * rope["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_group_count(config.linear_num_key_heads)
    else:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(expert_width(config))
    if config.model_type == "gpt_oss":
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def write_files(config: Any, folder: Path, file_types: Sequence[str]) -> None:
    """Writes <file type>.gguf in the model's published type, and quantizes that to the others."""
    folder.mkdir(parents=True, exist_ok=True)
    published = "MXFP4" if config.model_type == "gpt_oss" else "bf16"
    source = folder / f"{published}.gguf"
    writer = gguf.GGUFWriter(source, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    describe(writer, config)
    for tensor in tensors(config):
        size = math.prod(tensor.byte_shape)
        writer.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for tensor in tensors(config):
        writer.write_tensor_data(contents(tensor, random))
    writer.close()
    for file_type in file_types:
        if file_type != published:
            llama_cpp_peer.quantize(source, file_type)
