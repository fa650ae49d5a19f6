"""Reads what a checkpoint's config says of its quantisation. That is known before any weight is fetched."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from specfast.backends.formats import FLOAT8, MXFP4, NVFP4, TABLE4, WeightFormat
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.folder import Folder
from specfast.checkpoint.quantized.patterns import ModulePatterns
from specfast.errors import ModelError

# Each tool lists the modules that it has left alone under one of these keys.
_SKIPPED = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules"
_INSTEAD = "take the model's original weights with quantize='int4', or its GPTQ, AWQ, FP8 or GGUF export"
_MODELOPT = {"FP8": FLOAT8, "FP8_PER_CHANNEL_PER_TOKEN": FLOAT8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_COMPRESSED_FLOAT4 = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}


@dataclass(frozen=True)
class Quantization:
    """What a config says of its quantised matrices."""

    smallest: WeightFormat | None  # It is None if only the cache is quantised.
    method: str  # This is "gptq" or "awq" if the matrices have their layouts.
    sizes: tuple[int, ...] = ()  # A group has one of these numbers of columns, or all of them.
    block_rows: tuple[int, ...] = ()  # This many channels may share a scale.
    less_one: bool = False  # The zero points are stored less one.
    unquantized: ModulePatterns = field(default_factory=ModulePatterns)
    in_float8: ModulePatterns = field(default_factory=ModulePatterns)  # Others may have fewer bits.

    def smallest_for(self, module: str) -> WeightFormat | None:
        """Returns the smallest format that a module's matrix may have, or None if it is not quantised."""
        if module in self.unquantized:
            return None
        return FLOAT8 if module in self.in_float8 else self.smallest


def _integers(config: Fields, bits: object, method: str) -> WeightFormat:
    if bits not in (4, 8) or (method, bits) == ("awq", 8):
        raise _unsupported(config, f"{method} in {bits} bits")
    return WeightFormat(4 if bits == 4 else 8, torch.float16, 64, imported=True)


def _smallest(formats: Iterable[WeightFormat]) -> WeightFormat | None:
    return min(formats, key=lambda format: format.bits, default=None)


def _sizes(*values: object) -> tuple[int, ...]:
    return tuple(value for value in values if isinstance(value, int) and value > 0)


def _settings_apart(files: Folder) -> dict[str, Any]:
    """Returns the settings of the early exports of GPTQ and of modelopt, which have a file of their own."""
    name = files.name.lower()
    if (files.find if "gptq" in name else files.local)("quantize_config.json"):
        return {"quant_method": "gptq", **files.json("quantize_config.json")}
    # A model whose weights are in the cache must start without the hub.
    ask_hub = not files.cached or "fp4" in name or "fp8" in name
    if (files.find if ask_hub else files.local)("hf_quant_config.json"):
        return {"quant_method": "modelopt", **files.json("hf_quant_config.json")}
    return {}


def read_quantization(config: Fields, files: Folder) -> Quantization | None:
    """Refuses what cannot be read."""
    if config.get("quantization"):
        raise _unsupported(config, "MLX quantisation")
    settings = config.section("quantization_config") or config.section("compression_config")
    section = Fields(settings or _settings_apart(files), config.model)
    if not section.values:
        return None
    section = section.with_defaults(**section.section("quantization"))  # hf_quant_config.json nests its keys.
    skipped = [name for key in _SKIPPED for name in section.listed(key)]
    # An embedding is left alone unless the config asks for it.
    if "embed" not in str([section.get("config_groups"), section.get("quantized_layers")]).lower():
        skipped.append("embed_tokens*")
    quantization = _of_method(section)
    # compressed-tensors may list a module and yet quantise those within it.
    with_children = quantization.method != "compressed-tensors"
    return replace(quantization, unquantized=ModulePatterns(tuple(map(str, skipped)), with_children))


def _unsupported(config: Fields, what: str) -> ModelError:
    return config.refuse(f"{what} is not supported: {_INSTEAD}")


def _of_method(section: Fields) -> Quantization:
    unnamed = "bitsandbytes" if "load_in_4bit" in section.values else section.section("producer").get("name")
    method = str(section.get("quant_method", unnamed)).lower()
    if method == "bitsandbytes":
        if not (section.get("load_in_4bit") or section.get("_load_in_4bit")):
            raise _unsupported(section, "quantisation with bitsandbytes in 8 bits")
        return Quantization(TABLE4, method)
    if method == "compressed-tensors":
        return _compressed_tensors(section)
    if method == "mxfp4":
        return Quantization(MXFP4, method)
    if method.startswith("modelopt"):
        return _modelopt(section)
    if method in ("fp8", "fbgemm_fp8"):
        block = section.get("weight_block_size")
        rows, columns = block if isinstance(block, list) and len(block) == 2 else (None, None)
        return Quantization(FLOAT8, "fp8", _sizes(columns), _sizes(rows))
    if method in ("gptq", "awq", "auto-round"):
        return _gptq_or_awq(section, method)
    raise _unsupported(section, f"quantisation with {method!r}")


def _gptq_or_awq(section: Fields, method: str) -> Quantization:
    stated = map(section.get, ("packing_format", "checkpoint_format", "format", "version"))
    layout = str(next((value for value in stated if value is not None), None)).lower()
    layouts = {
        "gptq": ("none", "gptq", "gptq_v2"),
        "awq": ("none", "gemm"),
        "auto-round": ("auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq"),
    }
    if layout not in layouts[method] or section.get("is_marlin_format"):
        raise _unsupported(
            section, f"{method} in the layout {'marlin' if section.get('is_marlin_format') else layout!r}"
        )
    if section.get("adapter") or section.get("rotation"):
        raise _unsupported(section, f"{method} with an adapter or a rotation")
    method = "awq" if "awq" in method + layout else "gptq"
    sizes = _sizes(section.get("group_size"))
    less_one = method == "gptq" and layout not in ("gptq_v2", "auto_round", "auto_round:gptqmodel")
    return Quantization(_integers(section, section.get("bits"), method), method, sizes, less_one=less_one)


def _modelopt(section: Fields) -> Quantization:
    """Reads the settings of NVIDIA's Model Optimizer, which may differ from layer to layer."""
    layers = {"*": section} if section.get("quant_algo") else {}  # Without one, only the cache is quantised.
    if section.get("quant_algo") == "MIXED_PRECISION":
        listed = Fields(section.section("quantized_layers"), section.model)
        layers = {name: Fields(listed.section(name), section.model) for name in listed.values}
    formats = {}
    for name, layer in layers.items():
        if (format := _MODELOPT.get(algorithm := str(layer.get("quant_algo")))) is None:
            raise _unsupported(section, f"modelopt's {algorithm}")
        if format == NVFP4 and layer.get("group_size", NVFP4.group_size) != NVFP4.group_size:
            raise _unsupported(section, f"NVFP4 in groups of {layer.get('group_size')}")
        formats[name] = format
    in_float8 = ModulePatterns(tuple(name for name in formats if formats[name] == FLOAT8))
    return Quantization(_smallest(formats.values()), "modelopt", in_float8=in_float8)


def _compressed_tensors(section: Fields) -> Quantization:
    if (
        section.get("transform_config")
        or section.section("sparsity_config").get("format", "dense") != "dense"
    ):
        raise _unsupported(section, "compressed-tensors with transforms or a sparse layout")
    formats = []
    sizes = list[Any]()
    rows = list[Any]()
    groups = Fields(section.section("config_groups"), section.model)
    for group in (Fields(groups.section(name), section.model) for name in groups.values):
        weights = group.section("weights")
        layout = group.get("format", section.get("format"))
        if format := _COMPRESSED_FLOAT4.get(str(layout)):
            if weights.get("group_size") != format.group_size:
                raise _unsupported(section, f"{layout} in groups of {weights.get('group_size')}")
            formats.append(format)
            continue
        if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
            raise _unsupported(section, f"compressed-tensors in the layout {layout!r}")
        if weights.get("type") == "float" and weights.get("num_bits") != 8:
            raise _unsupported(section, f"compressed-tensors with floats of {weights.get('num_bits')} bits")
        formats.append(_integers(section, weights.get("num_bits", 8), "compressed-tensors"))
        block = weights.get("block_structure")
        block = block if isinstance(block, list) else []
        sizes += [weights.get("group_size"), *block[1:]]
        rows += block[:1]
    return Quantization(_smallest(formats), "compressed-tensors", _sizes(*sizes), _sizes(*rows))
