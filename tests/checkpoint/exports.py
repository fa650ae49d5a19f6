"""Writes quantised exports and adapters of a tiny model, each with a float32 model of the same values.

test_tools.py holds the readers against the formats' own tools, which are too slow to import here.
"""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

SHAPE = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 32, "num_attention_heads": 4, "std": 0.1}


def _words(codes, bits):
    """Packs the last dimension, the first code lowest. A code of -1 borrows from the next."""
    total = (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return total.int().contiguous()


def _integers(shape, bits, size, dtype, symmetric=False, scattered=False):
    groups = torch.arange(shape[1]) // size
    groups = (
        groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))] if scattered else groups
    )
    codes, zeros = torch.randint(2**bits, shape), torch.randint(2**bits, (shape[0], int(groups.max()) + 1))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = ((0.5 + torch.rand(zeros.shape)) / 2**bits / 5).to(dtype)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits=4, size=64, desc_act=False, v2=False, dtype=torch.float16):
    def write(shape):
        codes, zeros, scales, groups, values = _integers(
            shape, bits, size if size > 0 else shape[1], dtype, scattered=desc_act
        )
        stored = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - int(not v2), bits),
            "scales": scales.T,
        }
        return {**stored, "g_idx": groups.int(), "bias": torch.zeros(shape[0])}, values

    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "checkpoint_format": "gptq_v2" if v2 else "gptq",
    }, write


def awq(size=128):
    def write(shape):
        codes, zeros, scales, _, values = _integers(shape, 4, size, torch.float16)
        turned = (
            each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for each in (codes, zeros)
        )
        return {
            "qweight": _words(next(turned), 4),
            "qzeros": _words(next(turned), 4),
            "scales": scales.T,
        }, values

    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, write


def compressed(bits=4, size=32, symmetric=True, packed=True):
    def write(shape):
        codes, zeros, scales, _, values = _integers(shape, bits, size or shape[1], torch.bfloat16, symmetric)
        if not packed:
            return {
                "weight": (codes - 128).to(torch.int8),
                "weight_scale": scales,
                "input_scale": torch.ones(1),
            }, values
        stored = {
            "weight_packed": _words(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(shape),
        }
        return stored | ({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), values

    groups = {"group_0": {"weights": {"num_bits": bits, "group_size": size}}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else "int-quantized",
        "config_groups": groups,
    }, write


def fp8(block=None):
    """A block is the rows and the columns that share a scale. Without one, the whole tensor does."""

    def write(shape):
        codes, (height, width) = (torch.randn(shape) * 60).to(torch.float8_e4m3fn), block or shape
        scales = (0.5 + torch.rand(math.ceil(shape[0] / height), math.ceil(shape[1] / width))) / 600
        values = codes.float() * scales[torch.arange(shape[0]) // height][:, torch.arange(shape[1]) // width]
        return {
            "weight": codes,
            **({"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0]}),
        }, values

    return {"quant_method": "fp8", "weight_block_size": block}, write


def _float4(shape, size):
    """Returns random codes in pairs, and the numbers that they stand for."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() & 7]
    numbers = torch.where(codes > 7, -magnitudes, magnitudes)
    return codes[:, ::2] | codes[:, 1::2] << 4, numbers.unflatten(1, (-1, size))


def _compressed_float4(name, size):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "float", "group_size": size}}}
    return {"quant_method": "compressed-tensors", "format": f"{name}-pack-quantized", "config_groups": groups}


def mxfp4():
    def write(shape):
        pairs, numbers = _float4(shape, 32)
        scales = torch.randint(120, 123, numbers.shape[:2], dtype=torch.uint8)
        values = torch.ldexp(numbers, scales.int()[..., None] - 127).flatten(1)
        return {"weight_packed": pairs, "weight_scale": scales}, values

    return _compressed_float4("mxfp4", 32), write


def nvfp4(modelopt=True):
    def write(shape):
        pairs, numbers = _float4(shape, 16)
        scales = (448 * torch.rand(numbers.shape[:2])).to(torch.float8_e4m3fn)
        scales[0, :2] = torch.tensor([0, 2**-9])
        factor = (0.5 + torch.rand(())) / 12000
        stored = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
        stored["input_global_scale"] = torch.ones(1)
        if modelopt:
            stored = {"weight": pairs, "weight_scale_2": factor, "input_scale": torch.ones(())}
        return {**stored, "weight_scale": scales}, (numbers * scales.float()[..., None] * factor).flatten(1)

    own = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return own if modelopt else _compressed_float4("nvfp4", 16), write


def export(source, folder, config, write, skip="nothing"):
    """Replaces the projections of the source with random quantised ones."""
    torch.manual_seed(0)
    plain = load_file(source / "model.safetensors")
    made = {
        name: write(each.shape)
        for name, each in plain.items()
        if name.endswith(("_proj.weight", "_proj_qkvz.weight")) and skip not in name
    }

    def quantise(tensors):
        for name, (stored, _) in made.items():
            del tensors[name]
            for part, tensor in stored.items():
                tensors.setdefault(name.replace("weight", part), tensor.contiguous())

    wide = tiny.variant(
        source, folder / "wide", lambda tensors: tensors.update({name: made[name][1] for name in made})
    )
    return tiny.variant(source, folder / "export", quantise, quantization_config=config), wide


def gpt_oss_in_mxfp4(folder):
    """Returns a gpt-oss with its experts in the published layout, and a float32 model of the same values."""
    source = tiny.save_model(
        folder / "source", **tiny.FAMILIES["gpt-oss"] | SHAPE | {"intermediate_size": 96}
    )
    stored, values = {}, {}
    for name, stack in load_file(source / "model.safetensors").items():
        if stack.ndim == 3:
            experts, columns, channels = stack.shape
            parts, rows = mxfp4()[1]((experts * channels, columns))
            stored[f"{name}_blocks"] = parts["weight_packed"].view(experts, channels, -1, 16)
            stored[f"{name}_scales"] = parts["weight_scale"].view(experts, channels, -1)
            values[name] = rows.view(experts, channels, columns).mT.contiguous()

    def quantise(tensors):
        for name in values:
            del tensors[name]
        tensors |= stored

    wide = tiny.variant(source, folder / "wide", lambda tensors: tensors.update(values))
    return tiny.variant(
        source, folder / "export", quantise, quantization_config={"quant_method": "mxfp4"}
    ), wide


def lora(source, folder, **config):
    """Adapts the queries and the down projections, with a rank of 4 and a scale of 2."""
    torch.manual_seed(0)
    stored = {}

    def merge(tensors):
        for name in [name for name in tensors if name.endswith(("q_proj.weight", "down_proj.weight"))]:
            b, a = torch.randn(len(tensors[name]), 4) / 8, torch.randn(4, tensors[name].shape[1]) / 8
            stored.update(
                {
                    f"base_model.model.{name}".replace("weight", f"lora_{part}.weight"): each
                    for part, each in (("A", a), ("B", b))
                }
            )
            tensors[name] = tensors[name] + 2 * b @ a

    wide = tiny.variant(source, folder / "wide", merge)
    (adapter := folder / "adapter").mkdir()
    save_file(stored, adapter / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(source)}
    (adapter / "adapter_config.json").write_text(json.dumps(usual | config))
    return adapter, wide
