"""Reads the matrices of GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and NVFP4 checkpoints.

`Quantization` says which tool wrote them. A matrix's bits and groups follow from its own tensors.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import MXFP4, NVFP4, Scheme
from specfast.checkpoint.quantized import bitsandbytes
from specfast.checkpoint.quantized.config import Quantization
from specfast.checkpoint.quantized.grouped import (
    GroupedState,
    Rows,
    bytes_of,
    even_groups,
    float8_codes,
    nibbles,
)
from specfast.checkpoint.tensors import FORMATS, StoredTensor
from specfast.errors import ModelError

_BESIDE_ROWS = "weight_scale", "weight_scale_inv", "weight_packed"  # Each shows a row-major layout.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # These nibbles of a word hold its eight channels.
# These are for rounding activations and the cache, which specfast leaves in more bits.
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
    ".k_bias",
    ".v_bias",
)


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
        self.title = f"{model}: {name}"  # Errors start with this.
        self._tensors = tensors
        self.config = config
        self.channels, self.columns = shape

    def has(self, part: str) -> bool:
        return f"{self._name}.{part}" in self._tensors

    def dtype(self, part: str) -> str | None:
        return self._tensors[f"{self._name}.{part}"].dtype if self.has(part) else None

    def misfit(self, part: str, found: StoredTensor | None = None) -> ModelError:
        kind = f", as it is {found.dtype} {list(found.shape)}" if found else ""
        return ModelError(
            f"{self.title}.{part} does not fit a quantised matrix of {self.channels} by {self.columns}{kind};"
            " the checkpoint is damaged, or its config is another model's"
        )

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Without shapes, it takes any."""
        if not self.has(part):
            raise ModelError(
                f"{self._model} lacks the tensor {self._name}.{part}; the checkpoint is incomplete"
            )
        found = self._tensors.pop(f"{self._name}.{part}")
        if found.dtype not in dtypes or (shapes and found.shape not in shapes):
            raise self.misfit(part, found)
        return found

    def words(self, part: str, shape: Callable[[int], tuple[int, int]]) -> tuple[StoredTensor, int]:
        """Takes packed codes, whose shape is a function of the codes in a word. Returns their bits too."""
        found = self.take(part, ["I32"], shape(8), shape(4))
        return found, 4 if found.shape == shape(8) else 8

    def float4_scales(self, scales: Tensor) -> Tensor:
        """Checks for what the kernels would misread: NaN, and in E4M3 a sign."""
        if scales.view(torch.uint8).numpy().max() >= (0xFF if scales.dtype == torch.uint8 else 0x7F):
            raise ModelError(f"{self.title} has a scale that is NaN or negative; the checkpoint is damaged")
        return scales

    def spread(self, part: str, length: int, count: int, sizes: Collection[int]) -> np.ndarray:
        """Divides so many columns or channels into `count` groups, and returns each one's group."""
        for size in (*sizes, length // max(count, 1) or 1):
            if -(-length // size) == count:
                return even_groups(length, size)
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
        return codes[rows.start % per_word :][: rows.stop - rows.start : rows.step]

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
        module.groups("scales", scales.shape[0], "g_idx"),
        _along_channels(words, bits, order=order)
        if awq
        else lambda rows: _unpacked(words.transpose()[rows], bits)[:, :columns],
        scales.transpose().__getitem__,
        _along_channels(zeros, bits, lambda stored: stored + ones, order),
        scale_dtype=FORMATS[scales.dtype].dtype,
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
        even_groups(columns, format.group_size),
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

    def read_factors(rows: slice) -> Tensor:
        stored = read(rows)[:, 0].float()
        factors = 1 / stored if inverse else stored
        if not factors.isfinite().all():
            raise ModelError(f"{module.title}.{part} gives no finite scale; the checkpoint is damaged")
        return factors

    return read_factors


def _row_major(module: _Module) -> GroupedState:
    """Reads the layouts of compressed-tensors and FP8, whose tensors have a row for each channel."""
    channels = module.channels
    columns = module.columns
    name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    scales = module.take(name, FORMATS)
    read_scales, count = _by_rows(module, name, scales)
    scale_dtype = FORMATS[scales.dtype].dtype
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
            groups,
            lambda rows: _unpacked(words[rows], bits)[:, :columns],
            read_scales,
            read_zeros,
            scale_dtype=scale_dtype,
        )
    codes = module.take("weight", ["I8", "F8_E4M3"], (channels, columns))
    if codes.dtype == "F8_E4M3":
        title = f"{module.title}.weight"
        return GroupedState(8, "float8", groups, lambda rows: float8_codes(codes[rows], title), read_scales)
    if module.has("weight_zero_point"):
        signed, _ = _by_rows(
            module, "weight_zero_point", module.take("weight_zero_point", ["I8"], scales.shape)
        )
        read_zeros = _unsigned(signed)
    return GroupedState(
        8,
        "zero_point" if read_zeros else "symmetric",
        groups,
        _unsigned(codes.__getitem__),
        read_scales,
        read_zeros,
        scale_dtype=scale_dtype,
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
    if config is None or config.method == "bitsandbytes":
        return merged
    for key, shape in shapes.items():
        if len(shape) != 2:
            continue
        module = _Module(model, name := key.removesuffix(".weight"), shape, merged, config)
        if module.has("qweight"):
            merged[key] = _gptq_or_awq(module).tensor(shape[0])
            if module.has("bias") and f"{name}.bias" not in shapes and not merged[f"{name}.bias"][:].any():
                del merged[f"{name}.bias"]  # AutoGPTQ gave every projection one.
        elif "U8" in (module.dtype("weight"), module.dtype("weight_packed")) or module.has("weight_scale_2"):
            merged[key] = _float4(module).tensor(shape[0])
        elif module.dtype("weight") in ("I8", "F8_E4M3") or any(map(module.has, _BESIDE_ROWS)):
            merged[key] = _row_major(module).tensor(shape[0])
    return {name: tensor for name, tensor in merged.items() if not name.endswith(_UNUSED)}
