#!/usr/bin/env python3
"""Writes tests/fixtures/hybrid: the model of tests/models/hybrid_family.cpp, from transformers' own modules.

Needs torch and transformers 5.27 or later.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from make_fixtures import PROMPT_LENGTHS, VOCAB, make_case, randomize
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

WIDTH = 24
EPSILON = 1e-5


def config_for(model_type: str, **keys: Any) -> Any:
    return transformers.AutoConfig.for_model(model_type, hidden_size=WIDTH, **keys)


class Attention(llama.LlamaAttention):
    def __init__(self, heads: int, kv_heads: int, head_dim: int, base: float) -> None:
        config = config_for(
            "llama",
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rope_parameters={"rope_type": "default", "rope_theta": base},
            attn_implementation="eager",
        )
        super().__init__(config, layer_idx=0)
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
        return super().forward(x, self.rotary(x, torch.arange(length)[None]), causal)[0]


def mlp(width: int) -> nn.Module:
    return llama.LlamaMLP(config_for("llama", num_attention_heads=1, intermediate_size=width, mlp_bias=True))


def mamba() -> nn.Module:
    return MambaMixer(config_for("mamba", state_size=8, time_step_rank=3, use_bias=True), 0)


def mamba2(heads: int) -> nn.Module:
    sizes = {"state_size": 8, "num_heads": heads, "head_dim": 2 * WIDTH // heads}
    return Mamba2Mixer(config_for("mamba2", **sizes, n_groups=1, chunk_size=16, use_bias=True), 0)


class Block(nn.Module):
    def __init__(self, inner: nn.Module, norm_after: bool = False, multiplier: float = 1) -> None:
        super().__init__()
        self.before = nn.RMSNorm(WIDTH, EPSILON)
        self.inner = inner
        self.after = nn.RMSNorm(WIDTH, EPSILON) if norm_after else nn.Identity()
        self.multiplier = multiplier

    def forward(self, x: Tensor) -> Tensor:
        return x + self.after(self.inner(self.before(x))) * self.multiplier


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(
            Block(Attention(4, 2, 8, 1e4)),
            Block(mlp(40)),
            Block(mamba2(4), multiplier=0.5),
            Block(mlp(40), multiplier=0.5),
            Block(mamba()),
            Block(Attention(4, 4, 16, 50.0), norm_after=True),
            Block(mlp(22), norm_after=True, multiplier=0.75),
            Block(mlp(40)),
            Block(mamba2(8), norm_after=True),
        )
        self.norm = nn.RMSNorm(WIDTH, EPSILON)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, sequences: list[list[int]]) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(torch.tensor(sequences))))).log_softmax(-1)


def main() -> None:
    folder = Path(__file__).resolve().parents[1] / "tests/fixtures/hybrid"
    folder.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Hybrid().eval()
    for name, parameter in model.named_parameters():
        randomize(name, parameter)
    stored = {name: tensor.half() for name, tensor in model.state_dict().items()}
    save_file(stored, folder / "model.safetensors")
    model.double().load_state_dict(stored)
    cases = [make_case(model, length) for length in PROMPT_LENGTHS]
    (folder / "config.json").write_text(json.dumps({"model_type": "test_hybrid"}) + "\n")
    (folder / "expected.json").write_text(json.dumps({"cases": cases}) + "\n")


if __name__ == "__main__":
    main()
