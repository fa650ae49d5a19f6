"""Reads quantised experts that a checkpoint has stacked, in one tensor of codes and one of scales."""

from collections.abc import Mapping

from torch import Tensor

from specfast.backends.formats import FLOAT8
from specfast.checkpoint.quantized.config import Quantization
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.tensors import Index, StoredTensor
from specfast.errors import ModelError

_BLOCKS = "_blocks"
# These endings follow the name of the stack. Each has what that tensor is called beside a single matrix.
_SCALES = {
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
_UNUSED = "_input_scale", "_activation_scale"


def merge_stacks(tensors: Mapping[str, StoredTensor], config: Quantization | None) -> dict[str, StoredTensor]:
    """Returns the tensors with each stack of codes merged with its scales. `unstack` gives the matrices."""
    merged = dict(tensors)
    for key, codes in tensors.items():
        if key.endswith(_BLOCKS) and len(codes.shape) == 4:
            codes = _without_blocks(codes)
        is_scale = key.endswith(tuple(_SCALES))
        if len(codes.shape) != 3 or codes.dtype not in ("U8", "I8", "F8_E4M3") or is_scale:
            continue
        name = key.removesuffix(_BLOCKS)
        scales = {part: merged.pop(name + end) for end, part in _SCALES.items() if name + end in merged}
        if "weight_scale" not in scales:
            raise ModelError(f"{key} is stored as {codes.dtype} without scales; the checkpoint is incomplete")
        for unused in (key, *(name + end for end in _UNUSED)):
            merged.pop(unused, None)
        name = name.removesuffix(_BLOCKS)  # Some fine-tunes of gpt-oss were saved with this ending twice.
        merged[name] = _stack(name, {"weight": codes, **scales}, config or Quantization(FLOAT8, "fp8"))
    return merged


def _without_blocks(codes: StoredTensor) -> StoredTensor:
    """Joins the last two dimensions of gpt-oss's [experts, channels, groups, bytes of a group]."""
    experts, channels, groups, size = codes.shape

    def read(index: Index) -> Tensor:
        return codes.read((*index[:2], slice(0, groups), slice(0, size))).flatten(2)[..., index[2]]

    return StoredTensor.whole(read, codes.dtype, (experts, channels, groups * size))


def _stack(name: str, parts: Mapping[str, StoredTensor], config: Quantization) -> StoredTensor:
    experts, height, width = parts["weight"].shape
    if not experts:
        raise ModelError(f"{name} has no experts; the checkpoint is damaged")
    in_pairs = parts["weight"].dtype == "U8"  # A byte then has two codes of 4 bits.

    def misfit(part: str) -> ModelError:
        return ModelError(
            f"{name} has codes of the shape {[experts, height, width]}, which do not fit its scales of the"
            f" shape {list(parts[part].shape)}; the checkpoint is damaged"
        )

    def entries(part: str, transposed: bool) -> list[StoredTensor]:
        stored = parts[part]
        if stored.shape in ((), (1,)):
            return [stored] * experts
        if stored.shape[0] != experts:
            raise misfit(part)
        return stored.unstack(transposed and len(stored.shape) == 3)

    def matrices(transposed: bool) -> list[StoredTensor]:
        channels, columns = (width, height) if transposed else (height, width)
        apart = {
            f"{name}.{expert}.{part}": entry
            for part in parts
            for expert, entry in enumerate(entries(part, transposed))
        }
        shape = channels, 2 * columns if in_pairs else columns
        shapes = {f"{name}.{expert}.weight": shape for expert in range(experts)}
        found = merge_quantized("the model", apart, shapes, config)
        return [found[key] for key in shapes]

    if not in_pairs:
        return StoredTensor.stack((experts, height, width), matrices)
    # The columns are the dimension in which codes share a scale, so the shapes tell how the stack is turned.
    scales = parts["weight_scale"].shape
    if len(scales) != 3 or (scales[1] != height and scales[2] != width):
        raise misfit("weight_scale")
    return StoredTensor.stack_of(matrices(transposed=scales[1] != height))
