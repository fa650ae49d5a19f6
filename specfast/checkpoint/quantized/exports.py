"""Reads the matrices of GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and NVFP4 checkpoints.

The config says which tool wrote them. A matrix's bits and groups follow from its own tensors.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import FLOAT8, MXFP4, NVFP4, TABLE4, Scheme, WeightFormat
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.folder import Folder
from specfast.checkpoint.quantized import bitsandbytes
from specfast.checkpoint.quantized.grouped import GroupedState, Rows, bytes_of, nibbles
from specfast.checkpoint.tensors import FORMATS, StoredTensor
from specfast.errors import ModelError

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # These nibbles of a word hold its eight channels.
# These scales are for rounding activations and the cache, which specfast leaves in more bits.
_UNUSED = (
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".input_scale_ub",
    ".activation_scale",
    ".output_scale",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
)
_INSTEAD = "take the model's original weights with quantize='int4', or its GPTQ, AWQ, FP8 or GGUF export"
_MODELOPT = {"FP8": FLOAT8, "FP8_PER_CHANNEL_PER_TOKEN": FLOAT8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_COMPRESSED_FLOAT4 = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}


@dataclass(frozen=True)
class Quantization:
    """What a config says of its quantised matrices."""

    smallest: WeightFormat
    method: str  # This is "gptq" or "awq" if the matrices have their layouts.
    sizes: tuple[int, ...] = ()  # A group has one of these numbers of columns, or all of them.
    block_rows: tuple[int, ...] = ()  # This many channels may share a scale.
    less_one: bool = False  # The zero points are stored less one.


def _integers(config: Fields, bits: object, method: str) -> WeightFormat:
    if bits not in (4, 8) or (method, bits) == ("awq", 8):
        raise config.refuse(f"{method} in {bits} bits is not supported: {_INSTEAD}")
    return WeightFormat(4 if bits == 4 else 8, torch.float16, 64, imported=True)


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
    """Refuses what cannot be read, before any weight is downloaded."""

    def refuse(what: str) -> ModelError:
        return config.refuse(f"{what} is not supported: {_INSTEAD}")

    if config.get("quantization"):
        raise refuse("MLX quantisation")
    settings = config.section("quantization_config") or config.section("compression_config")
    section = Fields(settings or _settings_apart(files), config.model)
    if not section.values:
        return None
    unnamed = "bitsandbytes" if "load_in_4bit" in settings else section.section("producer").get("name")
    method = str(section.get("quant_method", unnamed)).lower()
    if method == "bitsandbytes":
        if not (section.get("load_in_4bit") or section.get("_load_in_4bit")):
            raise refuse("quantisation with bitsandbytes in 8 bits")
        return Quantization(TABLE4, method)
    if method == "compressed-tensors":
        return _compressed_tensors(section, refuse)
    if method == "mxfp4":
        return Quantization(MXFP4, method)
    if method.startswith("modelopt"):
        return _modelopt(section, refuse)
    if method in ("fp8", "fbgemm_fp8"):
        block = section.get("weight_block_size")
        rows, columns = block if isinstance(block, list) and len(block) == 2 else (None, None)
        return Quantization(FLOAT8, "fp8", _sizes(columns), _sizes(rows))
    if method not in ("gptq", "awq", "auto-round"):
        raise refuse(f"quantisation with {method!r}")
    layout = str(
        section.get(
            "packing_format", section.get("checkpoint_format", section.get("format", section.get("version")))
        )
    ).lower()
    layouts = {
        "gptq": ("none", "gptq", "gptq_v2"),
        "awq": ("none", "gemm"),
        "auto-round": ("auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq"),
    }
    if layout not in layouts[method] or section.get("is_marlin_format"):
        raise refuse(f"{method} in the layout {'marlin' if section.get('is_marlin_format') else layout!r}")
    if section.get("adapter") or section.get("rotation"):
        raise refuse(f"{method} with an adapter or a rotation")
    method = "awq" if "awq" in method + layout else "gptq"
    sizes = _sizes(section.get("group_size"))
    less_one = method == "gptq" and layout not in ("gptq_v2", "auto_round", "auto_round:gptqmodel")
    return Quantization(_integers(section, section.get("bits"), method), method, sizes, less_one=less_one)


def _modelopt(section: Fields, refuse: Callable[[str], ModelError]) -> Quantization:
    """Reads the settings of NVIDIA's Model Optimizer, which may differ from layer to layer."""
    section = section.with_defaults(**section.section("quantization"))  # hf_quant_config.json nests them.
    layers = [section] if section.get("quant_algo") else []  # Without one, only the cache is quantised.
    if section.get("quant_algo") == "MIXED_PRECISION":
        listed = Fields(section.section("quantized_layers"), section.model)
        layers = [Fields(listed.section(name), section.model) for name in listed.values]
    formats = set()
    for layer in layers:
        if (format := _MODELOPT.get(algorithm := str(layer.get("quant_algo")))) is None:
            raise refuse(f"modelopt's {algorithm}")
        if format == NVFP4 and layer.get("group_size", NVFP4.group_size) != NVFP4.group_size:
            raise refuse(f"NVFP4 in groups of {layer.get('group_size')}")
        formats.add(format)
    return Quantization(min(formats, key=lambda format: format.bits, default=FLOAT8), "modelopt")


def _compressed_tensors(section: Fields, refuse: Callable[[str], ModelError]) -> Quantization:
    if (
        section.get("transform_config")
        or section.section("sparsity_config").get("format", "dense") != "dense"
    ):
        raise refuse("compressed-tensors with transforms or a sparse layout")
    formats = []
    sizes = list[Any]()
    rows = list[Any]()
    groups = Fields(section.section("config_groups"), section.model)
    for group in (Fields(groups.section(name), section.model) for name in groups.values):
        weights = group.section("weights")
        layout = group.get("format", section.get("format"))
        if format := _COMPRESSED_FLOAT4.get(str(layout)):
            if weights.get("group_size") != format.group_size:
                raise refuse(f"{layout} in groups of {weights.get('group_size')}")
            formats.append(format)
            continue
        if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
            raise refuse(f"compressed-tensors in the layout {layout!r}")
        if weights.get("type") == "float" and weights.get("num_bits") != 8:
            raise refuse(f"compressed-tensors with floats of {weights.get('num_bits')} bits")
        formats.append(_integers(section, weights.get("num_bits", 8), "compressed-tensors"))
        block = weights.get("block_structure")
        block = block if isinstance(block, list) else []
        sizes += [weights.get("group_size"), *block[1:]]
        rows += block[:1]
    return Quantization(
        min(formats, key=lambda format: format.bits, default=FLOAT8),
        "compressed-tensors",
        _sizes(*sizes),
        _sizes(*rows),
    )


@lru_cache(maxsize=64)  # A model with experts has tens of thousands of matrices, in a few shapes.
def _even_groups(length: int, size: int) -> np.ndarray:
    return np.arange(length, dtype=np.int32) // size


class _Module:
    """Takes one projection's tensors out of the checkpoint's, and checks them against its shape."""

    def __init__(
        self,
        model: str,
        name: str,
        shape: tuple[int, ...],
        tensors: dict[str, StoredTensor],
        config: Quantization,
    ) -> None:
        self._model = model
        self._name = name
        self._tensors = tensors
        self.config = config
        self.channels, self.columns = shape

    def has(self, part: str) -> bool:
        return f"{self._name}.{part}" in self._tensors

    def dtype(self, part: str) -> str | None:
        return self._tensors[f"{self._name}.{part}"].dtype if self.has(part) else None

    def misfit(self, part: str) -> ModelError:
        return ModelError(
            f"{self._model}: {self._name}.{part} does not fit a quantised matrix of {self.channels} by"
            f" {self.columns}; the checkpoint is damaged, or its config is another model's"
        )

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Without shapes, it takes any."""
        if not self.has(part):
            raise ModelError(
                f"{self._model} lacks the tensor {self._name}.{part}; the checkpoint is incomplete"
            )
        found = self._tensors.pop(f"{self._name}.{part}")
        if found.dtype not in dtypes or (shapes and found.shape not in shapes):
            raise self.misfit(part)
        return found

    def words(self, part: str, shape: Callable[[int], tuple[int, int]]) -> tuple[StoredTensor, int]:
        """Takes packed codes, whose shape is a function of the codes in a word. Returns their bits too."""
        found = self.take(part, ["I32"], shape(8), shape(4))
        return found, 4 if found.shape == shape(8) else 8

    def numbers(self, codes: Tensor) -> Tensor:
        """Returns the bytes of FP8 codes. The kernels would read those for NaN as 480."""
        if ((data := codes.view(torch.uint8)).numpy() & 0x7F).max() == 0x7F:
            raise ModelError(f"{self._model}: {self._name}.weight holds a NaN; the checkpoint is damaged")
        return data

    def float4_scales(self, scales: Tensor) -> Tensor:
        """Checks for what the kernels would misread: NaN, and in E4M3 a sign."""
        if scales.view(torch.uint8).numpy().max() >= (0xFF if scales.dtype == torch.uint8 else 0x7F):
            raise ModelError(
                f"{self._model}: {self._name} has a scale that is NaN or negative; the checkpoint is damaged"
            )
        return scales

    def spread(self, part: str, length: int, count: int, sizes: Collection[int]) -> np.ndarray:
        """Divides so many columns or channels into `count` groups, and returns each one's group."""
        for size in (*sizes, length // max(count, 1) or 1):
            if -(-length // size) == count:
                return _even_groups(length, size)
        raise self.misfit(part)

    def groups(self, part: str, count: int, explicit: str) -> np.ndarray:
        if not self.has(explicit):
            return self.spread(part, self.columns, count, self.config.sizes)
        groups: np.ndarray = self.take(explicit, ["I32", "I64"], (self.columns,))[:].numpy().copy()
        if groups.min() < 0 or groups.max() >= count:
            raise self.misfit(explicit)
        return groups


def _unpacked(words: Tensor, bits: int) -> Tensor:
    return nibbles(words) if bits == 4 else bytes_of(words)


def _along_channels(
    words: StoredTensor,
    bits: int,
    fix: Callable[[Tensor], Tensor] = lambda x: x,
    order: list[int] | None = None,
) -> Rows:
    """Reads words of the shape [anything, channels / codes in a word], as [channels, anything]."""

    def read(rows: slice) -> Tensor:
        per_word = 32 // bits
        covering = slice(rows.start // per_word, -(-rows.stop // per_word))
        codes = _unpacked(fix(words.cut(1, covering)[:]), bits).T.contiguous()
        if order:
            codes = codes.unflatten(0, (-1, per_word))[:, order].flatten(0, 1)
        return codes[rows.start % per_word :][: rows.stop - rows.start]

    return read


def _gptq_or_awq(module: _Module) -> GroupedState:
    channels = module.channels
    columns = module.columns
    awq = module.config.method == "awq"
    words, bits = module.words(
        "qweight",
        lambda per_word: (columns, -(-channels // per_word)) if awq else (-(-columns // per_word), channels),
    )
    scales = module.take("scales", FORMATS)
    if scales.shape[1:] != (channels,) or (awq and bits != 4):
        raise module.misfit("scales")
    zeros = module.take("qzeros", ["I32"], (scales.shape[0], -(-channels * bits // 32)))
    # The writers subtract the ones from whole words, so a zero point of 0 borrows from its neighbour.
    ones = {4: 0x11111111, 8: 0x01010101}[bits] if module.config.less_one else 0
    order = _AWQ_ORDER if awq else None
    return GroupedState(
        bits,
        "zero_point",
        scales.dtype == "F16",
        module.groups("scales", scales.shape[0], "g_idx"),
        _along_channels(words, bits, order=order)
        if awq
        else lambda rows: _unpacked(words.transpose()[rows], bits)[:, :columns],
        scales.transpose().__getitem__,
        _along_channels(zeros, bits, lambda stored: stored + ones, order),
    )


def _by_rows(module: _Module, part: str, stored: StoredTensor) -> tuple[Rows, int]:
    """Reads a number for the tensor, or for each channel, group or block. Returns how many a channel has."""
    if len(stored.shape) > 2:
        raise module.misfit(part)
    height, count = (*stored.shape, 1, 1)[:2]
    if height == module.channels:
        return lambda rows: stored[rows].view(-1, count), count
    owners = torch.from_numpy(module.spread(part, module.channels, height, module.config.block_rows))

    def read(rows: slice) -> Tensor:
        everything = stored[:] if stored.shape else stored.read(())
        return everything.view(height, count)[owners[rows]]

    return read, count


def _float4(module: _Module) -> GroupedState:
    """Reads MXFP4 and NVFP4, which have two codes in a byte, the first in its low half."""
    channels = module.channels
    columns = module.columns
    pairs = module.take(
        "weight_packed" if module.has("weight_packed") else "weight", ["U8"], (channels, -(-columns // 2))
    )
    format = MXFP4 if module.dtype("weight_scale") == "U8" else NVFP4
    scales = module.take("weight_scale", ["U8", "F8_E4M3"], (channels, -(-columns // format.group_size)))
    return GroupedState(
        4,
        "float4",
        False,
        _even_groups(columns, format.group_size),
        lambda rows: nibbles(pairs[rows])[:, :columns],
        lambda rows: module.float4_scales(scales[rows]),
        read_factors=_factors(module) if format.factored else None,
    )


def _factors(module: _Module) -> Rows:
    """Reads NVFP4's scale for the whole tensor. compressed-tensors stores its inverse."""
    inverse = module.has("weight_global_scale")
    part = "weight_global_scale" if inverse else "weight_scale_2"
    read, count = _by_rows(module, part, module.take(part, FORMATS))
    if count != 1:
        raise module.misfit(part)
    return lambda rows: 1 / read(rows)[:, 0].float() if inverse else read(rows)[:, 0].float()


def _row_major(module: _Module) -> GroupedState:
    """Reads the layouts of compressed-tensors and FP8, whose tensors have a row for each channel."""
    channels = module.channels
    columns = module.columns
    name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    scales = module.take(name, FORMATS)
    read_scales, count = _by_rows(module, name, scales)
    half = scales.dtype == "F16"
    groups = module.groups(name, count, "weight_g_idx")
    read_zeros = None
    if module.has("weight_packed"):
        words, bits = module.words("weight_packed", lambda per_word: (channels, -(-columns // per_word)))
        if module.take("weight_shape", ["I32", "I64"], (2,))[:].tolist() != [channels, columns]:
            raise module.misfit("weight_shape")
        if module.has("weight_zero_point"):
            zeros = module.take("weight_zero_point", ["I32"], (-(-channels * bits // 32), count))
            read_zeros = _along_channels(zeros.transpose(), bits)
        scheme: Scheme = "zero_point" if read_zeros else "symmetric"
        return GroupedState(
            bits,
            scheme,
            half,
            groups,
            lambda rows: _unpacked(words[rows], bits)[:, :columns],
            read_scales,
            read_zeros,
        )
    codes = module.take("weight", ["I8", "F8_E4M3"], (channels, columns))
    if codes.dtype == "F8_E4M3":
        return GroupedState(8, "float8", False, groups, lambda rows: module.numbers(codes[rows]), read_scales)
    if module.has("weight_zero_point"):
        signed, _ = _by_rows(
            module, "weight_zero_point", module.take("weight_zero_point", ["I8"], scales.shape)
        )
        read_zeros = _unsigned(signed)
    return GroupedState(
        8,
        "zero_point" if read_zeros else "symmetric",
        half,
        groups,
        _unsigned(codes.__getitem__),
        read_scales,
        read_zeros,
    )


def _unsigned(read: Rows) -> Rows:
    return lambda rows: read(rows).view(torch.uint8) ^ 0x80


def merge_quantized(
    model: str,
    tensors: Mapping[str, StoredTensor],
    shapes: Mapping[str, tuple[int, ...]],
    config: Quantization | None,
) -> dict[str, StoredTensor]:
    """Returns the tensors with those of each quantised matrix in `shapes` merged into one."""
    merged = bitsandbytes.merge_quant_states(model, tensors)
    if config is None:
        return merged
    for key, shape in shapes.items():
        if len(shape) != 2:
            continue
        module = _Module(model, name := key.removesuffix(".weight"), shape, merged, config)
        if module.has("qweight"):
            merged[key] = _gptq_or_awq(module).tensor(shape[0])
            if module.has("bias") and f"{name}.bias" not in shapes and not merged[f"{name}.bias"][:].any():
                del merged[f"{name}.bias"]  # AutoGPTQ gave every projection one.
        elif module.has("weight_scale") and "U8" in (module.dtype("weight"), module.dtype("weight_packed")):
            merged[key] = _float4(module).tensor(shape[0])
        elif module.has("weight_scale") or module.has("weight_scale_inv") or module.has("weight_packed"):
            merged[key] = _row_major(module).tensor(shape[0])
    return {name: tensor for name, tensor in merged.items() if not name.endswith(_UNUSED)}
