"""Lists the tensors that a decoder needs, and finds them in a checkpoint."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf_files import GgufFiles, model_tensors
from specfast.checkpoint.quantized import merge_quantized
from specfast.checkpoint.tensors import FORMATS, Index, StoredTensor, check_tensors, text_model
from specfast.errors import ModelError
from specfast.models.config import Attention, Mlp, ModelConfig, NormConfig, Recurrence, TensorNames

HEAD = "lm_head.weight"
MTP = "mtp."  # The tensors of a built-in drafter start so.

Shapes = dict[str, tuple[int, ...]]


def _norm(name: str, norm: NormConfig | None, width: int) -> Shapes:
    if norm is None or not norm.affine:
        return {}
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if norm.kind == "layer" else {})


def _linear(name: str, channels: int, columns: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (channels, columns)} | ({f"{name}.bias": (channels,)} if bias else {})


def _attention(config: ModelConfig, attention: Attention) -> Shapes:
    names, queries, keys = config.names, config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths, shapes = (
        [queries * (1 + attention.gated), keys, keys] if len(names.qkv) == 3 else [queries + 2 * keys],
        Shapes(),
    )
    for name, width in zip(names.qkv, widths, strict=True):
        shapes |= _linear(name, width, config.hidden, attention.qkv_bias)
    for name in names.qk_norms:
        shapes |= _norm(name, attention.qk_norm, config.head_dim)
    return shapes | _linear(names.attention_out, config.hidden, queries, attention.out_bias)


def _recurrence(config: ModelConfig, own: Recurrence) -> Shapes:
    heads, values = own.value_heads, own.value_heads * own.value_dim
    shapes: Shapes = {"conv1d.weight": (own.channels, 1, own.taps), "A_log": (heads,), "dt_bias": (heads,)}
    for part, channels in (("qkv", own.channels), ("z", values), ("b", heads), ("a", heads)):
        shapes |= _linear(f"in_proj_{part}", channels, config.hidden)
    shapes |= _norm("norm", own.norm, own.value_dim) | _linear("out_proj", config.hidden, values)
    return {f"{config.names.recurrence}.{name}": shape for name, shape in shapes.items()}


def _mlp(config: ModelConfig, mlp: Mlp) -> Shapes:
    def projections(width: int, *names: str) -> Shapes:
        ups = {
            key: shape
            for name in names[:-1]
            for key, shape in _linear(name, width, config.hidden, mlp.bias).items()
        }
        return ups | _linear(names[-1], config.hidden, width, mlp.bias)

    names = config.names
    if names.fused_up:
        return _linear(names.fused_up, 2 * mlp.width, config.hidden) | projections(mlp.width, names.down)
    if not mlp.experts:
        return projections(mlp.width, *names.up, names.down)
    shapes = _linear(names.router, mlp.experts.count, config.hidden)
    for expert in range(mlp.experts.count):
        shapes |= projections(mlp.width, *(name.format(expert) for name in names.expert))
    if mlp.experts.shared_width:
        shapes |= _linear(names.shared_router, 1, config.hidden) | projections(
            mlp.experts.shared_width, *names.shared_expert
        )
    return shapes


def layer_shapes(config: ModelConfig) -> Shapes:
    names, shapes = config.names, Shapes()
    for index, layer in enumerate(config.layers):
        own = _norm(names.mixer_norm, layer.mixer_norm, config.hidden)
        own |= (
            _attention(config, layer.mixer)
            if isinstance(layer.mixer, Attention)
            else _recurrence(config, layer.mixer)
        )
        own |= _norm(names.mlp_norm, layer.mlp_norm, config.hidden) | _mlp(config, layer.mlp)
        for name in names.result_norms:
            own |= _norm(name, layer.result_norm, config.hidden)
        shapes |= {f"{names.layers}.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def with_single_experts(tensors: Mapping[str, StoredTensor], names: TensorNames) -> dict[str, StoredTensor]:
    """Returns the tensors with each expert's matrices apart, where a checkpoint has stacked them."""
    single = {}
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition("mlp.experts.")
        if len(tensor.shape) != 3 or kind not in ("gate_up_proj", "down_proj"):
            single[name.replace(".mlp.gate.weight", f".{names.router}.weight")] = tensor
            continue
        if tensor.dtype not in FORMATS:
            raise ModelError(
                f"{name} stacks quantised experts, which is not supported: take an export that has them apart"
            )
        for expert, matrix in enumerate(tensor.unstack()):
            gate, up, down = (f"{layer}{each.format(expert)}.weight" for each in names.expert)
            half = matrix.shape[0] // 2
            single |= (
                {down: matrix}
                if kind == "down_proj"
                else {gate: matrix.cut(0, slice(half)), up: matrix.cut(0, slice(half, None))}
            )
    return single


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
    names, found = config.names, model_tensors(files)
    found = with_single_experts(
        {name: each for name, each in text_model(found).items() if not name.startswith(MTP)}, names
    )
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
