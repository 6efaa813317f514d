#!/usr/bin/env python3
"""Writes the checkpoints of tests/fixtures/quantized, each packed by its format's own package.

expected.json holds what transformers computes in float64 from the weights (level - zero) * scale, with
activations and the cache left unquantized. With --model, packs a real model for benchmarks instead.

Needs what make_fixtures.py needs, and the package of each fixture: autoawq 0.2.9, gptqmodel 7.7,
auto-gptq 0.7.1 (install these with --no-deps) or compressed-tensors 0.21. Only ct-w4-asym needs
compressed-tensors 0.11, since 0.21 cannot write weight_g_idx.
Usage: scripts/make_quantized_fixtures.py [--output DIR] [--seed N] [NAME...]
       scripts/make_quantized_fixtures.py --model FOLDER_OR_NAME --format awq|gptq --output DIR
"""

import argparse
import copy
import importlib.metadata
import json
import re
import runpy
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import transformers
from make_expert_fixtures import make_cases
from make_fixtures import PROMPT_LENGTHS, Fixture, make_case, oracle, random_model, set_up_torch, write_each
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

Tensors = dict[str, Tensor]
# Is told each quantized module's name and the float64 matrix, [outputs, inputs], that its tensors stand for.
Observer = Callable[[str, Tensor], Any]

FP8_BLOCK = 128


class Format(Protocol):
    def save(self, model: Any, folder: Path, observe: Observer) -> None: ...


def matrix_of(module: Any) -> Tensor:
    """[outputs, inputs], as a view."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def linear_layers(model: Any, with_head: bool = False) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        is_wanted = with_head or module is not model.get_output_embeddings()
        if isinstance(module, torch.nn.Linear | Conv1D) and is_wanted:
            yield name, module


def fused_experts(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def split_experts(model: Any) -> None:
    """Gives each expert linear layers under their published names, as views of the model's 3-D tensors."""
    for fused in fused_experts(model):
        for number, (gate_up, down) in enumerate(zip(fused.gate_up_proj, fused.down_proj, strict=True)):
            expert = torch.nn.ModuleDict()
            gate, up = gate_up.chunk(2)
            for name, matrix in dict(gate_proj=gate, up_proj=up, down_proj=down).items():
                expert[name] = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
                expert[name].weight = torch.nn.Parameter(matrix)
            fused.add_module(str(number), expert)


def save_packed(model: Any, packed: dict[str, Tensors], config: dict[str, Any], folder: Path) -> None:
    """Saves the model with the tensors of some modules replaced."""
    state = {
        name: value for name, value in model.state_dict().items() if name.rpartition(".")[0] not in packed
    }
    for module, tensors in packed.items():
        state |= {f"{module}.{name}": value.contiguous() for name, value in tensors.items()}
    model.save_pretrained(folder, state_dict=state)
    path = folder / "config.json"
    keys = json.loads(path.read_text()) | {"quantization_config": config}
    path.write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n")


def expand_blocks(values: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    return (
        values.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    )


@dataclass
class Rounded:
    """A matrix on a grid of unsigned levels, as the packers of AWQ and GPTQ take it."""

    module: Any  # A float32 copy, which holds the rounded weights exactly.
    scales: Tensor  # [outputs, groups], with values that float16 holds.
    zeros: Tensor  # [outputs, groups]

    def check(self, unpacked: Tensor) -> Tensor:
        assert unpacked.dtype == torch.float64 and torch.equal(unpacked, matrix_of(self.module).double())
        return unpacked


def round_to_nearest(module: Any, bits: int, symmetric: bool, groups: Tensor) -> Rounded:
    """groups holds each input's group."""
    module = copy.deepcopy(module).float()
    weight, top = matrix_of(module), 2**bits - 1
    index, start = groups.long().expand_as(weight), torch.zeros(len(weight), int(groups.max()) + 1)
    low, high = (start.scatter_reduce(1, index, weight, bound) for bound in ("amin", "amax"))
    span = 2 * high.maximum(-low) if symmetric else high - low
    scales = (span / top).clamp(min=1e-6).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    weight.copy_((levels - zeros[:, groups]) * scales[:, groups])
    return Rounded(module, scales, zeros)


@dataclass
class Awq:
    group_size: int = 128
    # AutoAWQ cannot fold the scales of an ungated MLP into a matrix, so it divides the activation by them.
    scaled_activation: str | None = None

    def save(self, model: Any, folder: Path, observe: Observer) -> None:
        from awq.models._config import AwqConfig
        from awq.modules.act import ScaledActivation
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

        packed = {}
        for name, module in linear_layers(model):
            inputs = module.in_features
            if inputs % self.group_size:
                raise ValueError(f"AWQ needs whole groups of {self.group_size}; {name} has {inputs} inputs")
            divisors = torch.ones(inputs, dtype=module.weight.dtype)
            if self.scaled_activation and name.endswith(self.scaled_activation):
                module.weight *= divisors.uniform_(0.4, 2.5)
                activation = name.rpartition(".")[0] + ".act"
                packed[activation] = ScaledActivation(model.get_submodule(activation), divisors).state_dict()
            rounded = round_to_nearest(module, 4, False, torch.arange(inputs) // self.group_size)
            layer = WQLinear_GEMM.from_linear(
                rounded.module, 4, self.group_size, scales=rounded.scales.T, zeros=rounded.zeros.T
            )
            packed[name] = layer.state_dict()
            unpacked = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.double(), 4, self.group_size)
            observe(name, rounded.check(unpacked.T) / divisors.double())
        save_packed(model, packed, AwqConfig(q_group_size=self.group_size).to_transformers_dict(), folder)


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 128
    symmetric: bool = True
    checkpoint_format: str = "gptq"
    with_head: bool = False
    # Turns desc_act on. Modules whose names differ only in what this matches share an order of inputs.
    same_order: str | None = None

    def save(self, model: Any, folder: Path, observe: Observer) -> None:
        from gptqmodel.nn_modules.qlinear import PackableQuantLinear
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.quantization import QuantizeConfig
        from gptqmodel.utils import model as conversions

        grid = dict(bits=self.bits, group_size=self.group_size, sym=self.symmetric)
        grid["desc_act"] = self.same_order is not None
        config = QuantizeConfig(
            **grid, format=self.checkpoint_format, lm_head=self.with_head, offload_to_disk=False
        )
        config.meta_set_versionable("quantizer", [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"])
        orders: Tensors = {}
        packed = {}
        for name, module in linear_layers(model, self.with_head):
            outputs, inputs = matrix_of(module).shape
            order = torch.arange(inputs)
            if self.same_order:
                order = orders.setdefault(re.sub(self.same_order, "", name), torch.randperm(inputs))
            groups = (order // (self.group_size if self.group_size > 0 else inputs)).int()
            rounded = round_to_nearest(module, self.bits, self.symmetric, groups)
            layer = TorchLinear(
                **grid, in_features=inputs, out_features=outputs, bias=module.bias is not None
            )
            layer.pack_original(rounded.module, rounded.scales, rounded.zeros, groups)
            if self.checkpoint_format == "gptq":
                conversions.convert_gptq_v2_to_v1_format_module(layer, config)
            packed[name] = copy.deepcopy(layer.state_dict())
            if self.checkpoint_format == "gptq":
                conversions.convert_gptq_v1_to_v2_format_module(layer, self.bits, torch.int32)
            layer.scales = layer.scales.double()
            observe(name, rounded.check(PackableQuantLinear.dequantize_weight(layer).T))
        save_packed(model, packed, config.to_dict(), folder)


class AutoGptq:
    """AutoGPTQ gives every layer a bias, which is 0 where the model has none."""

    def save(self, model: Any, folder: Path, observe: Observer) -> None:
        # The package as a whole needs transformers 4, but this file stands alone.
        source = "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py"
        path = importlib.metadata.distribution("auto_gptq").locate_file(source)
        layer_class = runpy.run_path(str(path))["QuantLinear"]
        packed = {}
        for name, module in linear_layers(model):
            outputs, inputs = module.weight.shape
            groups = torch.arange(inputs) // 128
            rounded = round_to_nearest(module, 4, True, groups)
            layer = layer_class(4, 128, inputs, outputs, bias=True)
            layer.pack(rounded.module, rounded.scales, rounded.zeros, groups)
            packed[name] = {
                key: value.half() if key == "scales" else value for key, value in layer.state_dict().items()
            }
            observe(name, rounded.check(layer.double()(torch.eye(inputs).double()).T))
        config = transformers.GPTQConfig(bits=4, group_size=128, desc_act=False, sym=True).to_dict()
        old_keys = (
            "quant_method",
            "bits",
            "group_size",
            "damp_percent",
            "desc_act",
            "sym",
            "true_sequential",
        )
        save_packed(model, packed, {key: config[key] for key in old_keys}, folder)


def block_of(arguments: Any, shape: torch.Size) -> tuple[int, int]:
    """The rows and columns that share a scale in compressed-tensors."""
    if arguments.strategy == "block":
        return arguments.block_structure[0], arguments.block_structure[1]
    rows = shape[0] if arguments.strategy == "tensor" else 1
    return rows, arguments.group_size if arguments.strategy == "group" else shape[1]


@dataclass
class CompressedTensors:
    format: str | None  # None lets the package choose one for each group.
    groups: list[dict[str, Any]]
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: dict[str, Any] | None = None

    @staticmethod
    def calibrate(module: Any) -> Tensor:
        """Sets the scales and zero points, rounds the weights to them, and returns the exact weights."""
        from compressed_tensors.quantization.utils import calculate_qparams

        arguments, weight = module.quantization_scheme.weights, module.weight
        block = block_of(arguments, weight.shape)
        order = torch.arange(weight.shape[1])
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(len(order))
            module.weight_g_idx.copy_(order // block[1])
        in_order = weight[None, :, order.argsort()].float()
        low, high = (
            sign * functional.max_pool2d(sign * in_order, block, ceil_mode=True)[0] for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, arguments)
        module.weight_scale.copy_(scales.view_as(module.weight_scale))
        module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
        scales, zeros = (
            expand_blocks(values.view_as(low), block, weight.shape)[:, order]
            for values in (module.weight_scale, module.weight_zero_point)
        )
        if arguments.type == "float":
            levels = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double()
        else:
            half = 2 ** (arguments.num_bits - 1)
            levels = ((weight / scales).round() + zeros).clamp(-half, half - 1)
        exact = (levels - zeros) * scales
        # In 16 bits the package would round these to other levels.
        module.weight.data = exact.float()
        return exact

    @staticmethod
    def unpack(module: Any) -> Tensor:
        """What the package unpacks, less the zero points and times the scales."""
        from compressed_tensors.compressors import unpack_from_int32

        arguments, scales = module.quantization_scheme.weights, torch.atleast_2d(module.weight_scale)
        if hasattr(module, "weight_packed"):
            shape = torch.Size(module.weight_shape.tolist())
            levels = unpack_from_int32(module.weight_packed, arguments.num_bits, shape)
        else:
            levels = module.weight
        zeros = torch.zeros_like(scales)
        if not arguments.symmetric:
            zeros = unpack_from_int32(
                module.weight_zero_point, arguments.num_bits, scales.shape, packed_dim=0
            )
        block = block_of(arguments, levels.shape)
        columns = module.weight_g_idx * block[1] if hasattr(module, "weight_g_idx") else slice(None)
        scales, zeros = (expand_blocks(values, block, levels.shape)[:, columns] for values in (scales, zeros))
        return (levels.double() - zeros) * scales

    def save(self, model: Any, folder: Path, observe: Observer) -> None:
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        groups = {
            f"group_{number}": {"targets": ["Linear"]} | keys for number, keys in enumerate(self.groups)
        }
        ignore = ["lm_head", *self.ignore]
        apply_quantization_config(
            model,
            QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=self.kv_cache_scheme),
        )
        for name, parameter in model.named_parameters():
            if name.endswith(("input_scale", "k_scale", "v_scale")):
                parameter.uniform_(0.02, 0.08)
        modules = {name: module for name, module in linear_layers(model) if hasattr(module, "weight_scale")}
        exact = {name: self.calibrate(module) for name, module in modules.items()}
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format=self.format)
        compressor.compress_model(model)
        compressor.quantization_config.ignore = (
            ignore  # The package spells patterns out; some files keep them.
        )
        for name, module in modules.items():
            assert torch.equal(self.unpack(module), exact[name])
            observe(name, exact[name])
        model.save_pretrained(folder)
        compressor.update_config(folder)


@dataclass
class Fp8:
    """quant_method fp8, rounded by transformers: in blocks, or by whole tensors under AutoFP8's names."""

    in_blocks: bool

    def save(self, model: Any, folder: Path, observe: Observer) -> None:
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        routers = [name for name, _ in model.named_modules() if name.endswith(".mlp.gate")]
        config: Any = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", *routers])
        if not self.in_blocks:
            config.weight_block_size = None
        quantizer: Any = Fp8Quantize(SimpleNamespace(quantization_config=config))
        packed = {}
        for name, module in linear_layers(model):
            rows, cols = module.weight.shape
            block = config.weight_block_size or (rows, cols)
            # transformers takes only whole blocks, while published files end in partial ones.
            padded = functional.pad(module.weight, (0, -cols % block[1], 0, -rows % block[0]))
            result = quantizer.convert({"layer.weight": padded})
            levels, scales = result["layer.weight"][:rows, :cols], result["layer.weight_scale_inv"]
            if self.in_blocks:
                packed[name] = dict(weight=levels, weight_scale_inv=scales)
            else:
                input_scale = torch.empty(()).uniform_(0.02, 0.08)
                packed[name] = dict(weight=levels, weight_scale=scales.reshape(()), input_scale=input_scale)
            exact = levels.double() * expand_blocks(scales, block, levels.shape)
            unpacked = quantizer.reverse_op.convert(
                {"weight": result["layer.weight"], "weight_scale_inv": scales}
            )
            assert torch.equal(unpacked["weight"][:rows, :cols], exact.float())
            observe(name, exact)
        auto_fp8 = dict(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"])
        save_packed(model, packed, config.to_dict() if self.in_blocks else auto_fp8, folder)


def small(model_type: str, dtype: torch.dtype = torch.float16, **options: Any) -> Fixture:
    return Fixture(
        model_type, dtype, dict(hidden_size=128, num_attention_heads=4, num_hidden_layers=1) | options
    )


def llama(dtype: torch.dtype = torch.float16, model_type: str = "llama", **options: Any) -> Fixture:
    return small(
        model_type, dtype, **dict(num_key_value_heads=2, head_dim=32, intermediate_size=256) | options
    )


def qwen3_moe(dtype: torch.dtype, width: int) -> Fixture:
    experts = dict(num_experts=4, num_experts_per_tok=2, norm_topk_prob=True)
    return llama(dtype, "qwen3_moe", head_dim=16, moe_intermediate_size=width, **experts)


def integers(bits: int, strategy: str, **options: Any) -> dict[str, Any]:
    return dict(type="int", num_bits=bits, strategy=strategy, **options)


def floats(strategy: str, **options: Any) -> dict[str, Any]:
    return dict(type="float", num_bits=8, strategy=strategy, **options)


NEOX = small("gpt_neox", intermediate_size=256, rotary_pct=0.5)
W4 = dict(weights=integers(4, "group", group_size=128))
W4_ASYMMETRIC = dict(weights=integers(4, "group", group_size=32, symmetric=False, actorder="group"))
W8 = dict(weights=integers(8, "channel"))
W8A8 = W8 | dict(input_activations=integers(8, "tensor"))
FP8_ROWS = dict(weights=floats("channel"), input_activations=floats("token", dynamic=True))
FP8_TENSORS = dict(weights=floats("tensor"), input_activations=floats("tensor"))
FP8_BLOCKS = dict(
    weights=floats("block", block_structure=[FP8_BLOCK, FP8_BLOCK]),
    input_activations=floats("group", group_size=FP8_BLOCK, dynamic=True),
)
MIXED = CompressedTensors(
    None,
    [
        W4 | dict(targets=[r"re:.*\.0\.self_attn\.[qkvo]_proj$", "re:.*gate_proj$"]),
        W8 | dict(targets=["re:.*up_proj$"]),
        FP8_ROWS | dict(targets=[r"re:.*\.1\.self_attn\.[qkvo]_proj$", "re:.*down_proj$"]),
    ],
    ignore=(r"re:model\.layers\.1\.mlp\..*", "model.layers.0.self_attn.k_proj"),
)

FIXTURES: dict[str, tuple[Fixture, Format]] = {
    "awq": (llama(model_type="qwen2", intermediate_size=384), Awq()),
    "awq-g32": (llama(), Awq(32)),
    "awq-neox": (NEOX, Awq(scaled_activation="dense_4h_to_h")),
    "gptq": (llama(intermediate_size=384), Gptq()),
    "gptq-zero-bias": (llama(), AutoGptq()),
    "gptq-asym": (llama(), Gptq(4, 32, symmetric=False)),
    "gptq-v2": (llama(), Gptq(4, 64, symmetric=False, checkpoint_format="gptq_v2")),
    # In layer 0, modules with the same input have the same order, as in real files. In layer 1 none do.
    "gptq-desc-act": (
        llama(num_hidden_layers=2),
        Gptq(4, 32, symmetric=False, same_order=r"(?<=0\.self_attn\.)[qkv]_proj|(?<=0\.mlp\.)(gate|up)_proj"),
    ),
    "gptq-int8": (llama(), Gptq(8, -1, symmetric=False, with_head=True)),
    "gptq-gptj": (
        small("gptj", n_inner=256, rotary_dim=16),
        Gptq(4, 32, same_order=r"attn\.[qkv]_proj|mlp\.fc_in"),
    ),
    "gptq-gpt2": (small("gpt2", n_inner=256), Gptq(4, 64, symmetric=False)),
    "gptq-neox": (NEOX, Gptq(4, 32, symmetric=False)),
    "ct-w4": (llama(torch.bfloat16, intermediate_size=384), CompressedTensors("pack-quantized", [W4])),
    "ct-w4-asym": (llama(), CompressedTensors("pack-quantized", [W4_ASYMMETRIC])),
    "ct-w8": (llama(), CompressedTensors("pack-quantized", [W8])),
    "ct-int8": (llama(torch.bfloat16), CompressedTensors("int-quantized", [W8A8])),
    "ct-fp8": (llama(torch.bfloat16), CompressedTensors("float-quantized", [FP8_ROWS])),
    "ct-fp8-tensor": (
        llama(torch.bfloat16),
        CompressedTensors(None, [FP8_TENSORS], kv_cache_scheme=floats("tensor")),
    ),
    "ct-fp8-block": (llama(torch.bfloat16), CompressedTensors("float-quantized", [FP8_BLOCKS])),
    "ct-mixed": (llama(torch.bfloat16, num_hidden_layers=2), MIXED),
    # The MLP has several blocks in both directions, of which the last are partial.
    "fp8-block": (llama(torch.bfloat16, hidden_size=192, intermediate_size=320), Fp8(in_blocks=True)),
    "fp8-tensor": (llama(torch.bfloat16), Fp8(in_blocks=False)),
    # Their routers are not quantized.
    "moe-gptq": (qwen3_moe(torch.float16, 128), Gptq(4, 32, symmetric=False)),
    "moe-fp8-block": (qwen3_moe(torch.bfloat16, 160), Fp8(in_blocks=True)),
}


def make_uneven(matrix: Tensor) -> None:
    """Makes scales and zero points vary. Rows of one sign get the lowest or the highest zero point."""
    rows, cols = matrix.shape
    values = torch.randn(rows, cols) + 0.7 * torch.randn(rows, cols // 32).repeat_interleave(32, 1)
    values *= 2 ** (2 * torch.rand(rows, 1) + torch.rand(cols))
    values *= 2 ** torch.rand(cols // 32).repeat_interleave(32)
    chosen = torch.randperm(rows)[:8]
    values[chosen] = values[chosen].abs() * torch.tensor([[0.5], [-0.5]]).repeat(4, 1)
    matrix.copy_(values * matrix.float().std() / values.std())


def write_fixture(name: str, folder: Path) -> None:
    fixture, packing = FIXTURES[name]
    model = random_model(fixture)
    split_experts(model)
    for _, module in linear_layers(model, with_head=not model.config.tie_word_embeddings):
        make_uneven(matrix_of(module))
    # A new model has rotary frequencies that were never rounded.
    config = copy.deepcopy(model.config)
    exact = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    split_experts(exact)
    exact.eval().load_state_dict(model.state_dict())
    for experts in fused_experts(model):
        del experts.gate_up_proj, experts.down_proj

    def replace(module: str, weight: Tensor) -> None:
        matrix = matrix_of(exact.get_submodule(module))
        assert (weight - matrix).norm() < 0.25 * matrix.norm(), module
        matrix.copy_(weight)

    shutil.rmtree(folder, ignore_errors=True)
    packing.save(model, folder, replace)
    (folder / "generation_config.json").unlink()
    if fused_experts(exact):
        cases = make_cases(exact)
    else:
        cases = [make_case(oracle(exact), length) for length in PROMPT_LENGTHS]
    (folder / "expected.json").write_text(json.dumps({"cases": cases}) + "\n")


@torch.no_grad()
def pack_model(source: str, packing: Format, folder: Path) -> None:
    """Rounds a model folder or a model of the hub to nearest, and saves it with its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    packing.save(model, folder, lambda module, weight: None)
    if not Path(source).is_dir() or any(Path(source).glob("tokenizer*")):
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_names = [name for name in FIXTURES if name != "ct-w4-asym"]
    parser.add_argument("names", nargs="*", default=default_names, help=f"any of {', '.join(FIXTURES)}")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a folder or a name on the hub, to pack to 4 bits")
    parser.add_argument("--format", choices=["awq", "gptq"], help="for --model")
    parser.add_argument("--group-size", type=int, default=128, help="for --model")
    arguments = parser.parse_args()
    set_up_torch()
    if arguments.model:
        if not arguments.format or not arguments.output:
            parser.error("--model needs --format and --output")
        packing = (Awq if arguments.format == "awq" else Gptq)(group_size=arguments.group_size)
        pack_model(arguments.model, packing, arguments.output)
        return
    output = arguments.output or Path(__file__).resolve().parents[1] / "tests/fixtures/quantized"
    write_each(parser, arguments, FIXTURES, output, write_fixture)


if __name__ == "__main__":
    main()
