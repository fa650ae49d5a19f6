"""Undoes what llama.cpp's converter has done to a checkpoint's tensors, without reading them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf_architectures import Architecture, head_dim, recurrence_sizes
from specfast.checkpoint.gguf_tensors import GgufTensor
from specfast.checkpoint.tensors import StoredTensor


def original_tensors(
    kind: Architecture, own: Fields, tensors: Mapping[str, GgufTensor]
) -> dict[str, StoredTensor]:
    """Returns the checkpoint's tensors under their own names. `own` has the architecture's metadata."""
    found = {}
    for fused, whole in tensors.items():
        for name, tensor in _unfused(kind, own, fused, tensors):
            try:
                tensor = _in_order(kind, own, name, tensor)
            except ValueError as error:
                raise whole.misfit() from error
            usual = kind.name(name, own)
            for expert, stored in enumerate(tensor.stored()):
                found[usual.replace("{}", str(expert))] = _restored(kind, name, stored)
    return found


def _unfused(
    kind: Architecture, own: Fields, name: str, tensors: Mapping[str, GgufTensor]
) -> Iterator[tuple[str, GgufTensor]]:
    """Yields the projections whose rows the converter has joined in a tensor, or else that tensor."""
    tensor, (layer, _, part) = tensors[name], name.rpartition(".")[0].rpartition(".")
    count = len(tensor.rows)
    if part == "attn_qkv_gate":
        sizes = {"ssm_qkv": count - own.size("ssm.inner_size"), "attn_gate": own.size("ssm.inner_size")}
    elif part == "ssm_beta_alpha":
        sizes = {"ssm_beta": count // 2, "ssm_alpha": count - count // 2}
    elif part == "ffn_gate_up_exps":
        sizes = {"ffn_gate_exps": count // 2, "ffn_up_exps": count - count // 2}
    elif part == "attn_qkv" and f"{layer}.ssm_a" in tensors:  # The file has one name for two things.
        sizes = {"ssm_qkv": count}
    elif part == "attn_qkv" and part not in kind.names:
        keys = head_dim(own) * own.size("attention.head_count_kv", own.size("attention.head_count"))
        sizes = {"attn_q": count - 2 * keys, "attn_k": keys, "attn_v": keys}
    else:
        yield name, tensor
        return
    if min(sizes.values()) < 1:
        raise tensor.misfit()
    for each, rows in zip(sizes, np.split(tensor.rows, np.cumsum([*sizes.values()])[:-1]), strict=True):
        yield name.replace(part, each), replace(tensor, rows=rows)


def _in_order(kind: Architecture, own: Fields, name: str, tensor: GgufTensor) -> GgufTensor:
    """Puts rows and columns back in their places. It raises a ValueError if the heads do not divide them."""
    if kind.paired and re.search(r"\.attn_[qk]\.", name):
        return replace(tensor, rows=tensor.rows.reshape(-1, head_dim(own) // 2, 2).swapaxes(1, 2).ravel())
    if not kind.recurrent or not re.search(r"\.(ssm_(?!norm)|attn_gate\.)", name):
        return tensor
    key_heads, heads, key_dim, _ = recurrence_sizes(own)

    def grouped(places: np.ndarray) -> np.ndarray:
        """In the file the key heads take turns, and in the checkpoint each has its value heads together."""
        return places.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()

    if ".ssm_out." in name:
        return replace(tensor, columns=grouped(np.arange(tensor.shape[-1])))
    first = 2 * key_heads * key_dim if re.search(r"\.ssm_(qkv|conv1d)\.", name) else 0
    return replace(tensor, rows=np.concatenate([tensor.rows[:first], grouped(tensor.rows[first:])]))


def _restored(kind: Architecture, name: str, tensor: StoredTensor) -> StoredTensor:
    """Gives a small tensor its former values and shape."""

    def changed(change: Callable[[Tensor], Tensor], shape: tuple[int, ...] = tensor.shape) -> StoredTensor:
        return StoredTensor.whole(lambda index: change(tensor[:]).reshape(shape)[index], tensor.dtype, shape)

    if kind.norm_offset and name.endswith("norm.weight") and ".ssm_norm." not in name:
        return changed(lambda gain: gain.float() - kind.norm_offset)
    if name.endswith(".ssm_a"):
        return changed(lambda rate: rate.float().neg().log())
    if ".ssm_conv1d." in name:
        return changed(lambda taps: taps, (tensor.shape[0], 1, *tensor.shape[1:]))
    if ".ffn_gate_inp_shexp." in name and len(tensor.shape) == 1:
        return changed(lambda row: row, (1, *tensor.shape))
    return tensor
