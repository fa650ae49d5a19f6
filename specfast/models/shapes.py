"""Lists the tensors that a decoder needs, and finds them in a checkpoint."""

from collections.abc import Callable

import torch
from torch import Tensor

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf_config import GgufFiles
from specfast.checkpoint.quantized import merge_quantized
from specfast.checkpoint.tensors import Index, StoredTensor, check_tensors, read_tensors
from specfast.models.config import Attention, Mlp, ModelConfig, NormConfig

HEAD = "lm_head.weight"

Shapes = dict[str, tuple[int, ...]]


def _norm(name: str, norm: NormConfig | None, width: int) -> Shapes:
    if norm is None or not norm.affine:
        return {}
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if norm.kind == "layer" else {})


def _linear(name: str, channels: int, columns: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (channels, columns)} | ({f"{name}.bias": (channels,)} if bias else {})


def _attention(config: ModelConfig, attention: Attention) -> Shapes:
    names, queries, keys = config.names, config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths, shapes = [queries, keys, keys] if len(names.qkv) == 3 else [queries + 2 * keys], Shapes()
    for name, width in zip(names.qkv, widths, strict=True):
        shapes |= _linear(name, width, config.hidden, attention.qkv_bias)
    for name in names.qk_norms:
        shapes |= _norm(name, attention.qk_norm, config.head_dim)
    return shapes | _linear(names.attention_out, config.hidden, queries, attention.out_bias)


def _mlp(config: ModelConfig, mlp: Mlp) -> Shapes:
    shapes = Shapes()
    for name in config.names.up:
        shapes |= _linear(name, mlp.width, config.hidden, mlp.bias)
    return shapes | _linear(config.names.down, config.hidden, mlp.width, mlp.bias)


def layer_shapes(config: ModelConfig) -> Shapes:
    names, shapes = config.names, Shapes()
    for index, layer in enumerate(config.layers):
        own = _norm(names.mixer_norm, layer.mixer_norm, config.hidden) | _attention(config, layer.mixer)
        own |= _norm(names.mlp_norm, layer.mlp_norm, config.hidden) | _mlp(config, layer.mlp)
        shapes |= {f"{names.layers}.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def tensor_shapes(config: ModelConfig) -> Shapes:
    """Returns each tensor's shape by its name, without the base. A matrix is [channels, columns]."""
    names, width = config.names, config.embedding_width or config.hidden
    shapes: Shapes = dict.fromkeys((f"{names.embedding}.weight", HEAD), (config.vocabulary, width))
    if names.positions:
        shapes |= _linear(names.positions, names.first_position + config.context, config.hidden)
    if config.embedding_width:
        inward, outward = names.projections
        shapes |= _linear(inward, config.hidden, width) | _linear(outward, width, config.hidden)
    return shapes | _norm(names.norm, config.final_norm, config.hidden) | layer_shapes(config)


def find_tensors(files: ModelFiles, config: ModelConfig) -> dict[str, StoredTensor]:
    """Returns the tensors that `tensor_shapes` lists, after checking every name and shape."""
    names, found = config.names, files.tensors if isinstance(files, GgufFiles) else read_tensors(files)
    base = names.base if any(name.startswith(names.base) for name in found) else ""
    shapes = {name if name == HEAD else base + name: shape for name, shape in tensor_shapes(config).items()}
    found = merge_quantized(files.name, found, shapes, config.quantization)
    tensors = {name: tensor for name, tensor in found.items() if not name.endswith(names.buffers)}
    transposed = f"{base}{names.layers}." if names.transposed else ""
    if transposed and not isinstance(files, GgufFiles):  # Quantisers and converters turn their matrices.
        for name, tensor in tensors.items():
            if name.startswith(transposed) and len(tensor.shape) == 2 and not tensor.quant_state:
                tensors[name] = tensor.transpose()
    embedding = f"{base}{names.embedding}.weight"
    if config.tied and (either := tensors.get(embedding) or tensors.get(HEAD)):
        tensors = {embedding: either, HEAD: either, **tensors}
    if files.adapter:
        tensors = files.adapter.merge(tensors, names.base, base, transposed)
    check_tensors(files.name, tensors, shapes)
    return {name.removeprefix(base): tensor for name, tensor in tensors.items()}


def placeholders(
    shapes: Shapes, config: ModelConfig, fill: Callable[[list[int]], Tensor] = torch.empty
) -> dict[str, StoredTensor]:
    """Returns tensors with no file behind them, for sizing a model before it is downloaded."""

    def read(index: Index) -> Tensor:
        return fill([part.stop - part.start for part in index])

    tensors = {name: StoredTensor.whole(read, "BF16", shape) for name, shape in shapes.items()}
    if config.tied and HEAD in tensors:
        tensors[HEAD] = tensors[f"{config.names.embedding}.weight"]
    return tensors
