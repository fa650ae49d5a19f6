"""Where a Llama checkpoint keeps the decoder's weights."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from specfast.backends.base import Backend, Format
from specfast.models.checkpoint import Stacked, Stored, check_tensors, read_headers
from specfast.models.config import Config
from specfast.models.decoder import Layer, Weights
from specfast.models.files import ModelFiles
from specfast.models.packing import Matrix

_EMBEDDING, _HEAD, _NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class _Projection(NamedTuple):
    channels: int
    columns: int
    biased: bool


def _projections(config: Config) -> dict[str, _Projection]:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "self_attn.q_proj": _Projection(queries, config.hidden, config.attention_bias),
        "self_attn.k_proj": _Projection(keys, config.hidden, config.attention_bias),
        "self_attn.v_proj": _Projection(keys, config.hidden, config.attention_bias),
        "self_attn.o_proj": _Projection(config.hidden, queries, config.attention_bias),
        "mlp.gate_proj": _Projection(config.intermediate, config.hidden, config.mlp_bias),
        "mlp.up_proj": _Projection(config.intermediate, config.hidden, config.mlp_bias),
        "mlp.down_proj": _Projection(config.hidden, config.intermediate, config.mlp_bias),
    }


def _head_format(format: Format) -> Format:
    """Of all matrices the head suffers most from 4 bits."""
    return "int8" if format == "int4" else format


def weight_bytes(config: Config, backend: Backend, format: Format, tied: bool) -> int:
    layer = sum(backend.weight_bytes(p.channels, p.columns, format) for p in _projections(config).values())
    head = backend.weight_bytes(config.vocabulary, config.hidden, _head_format(format))
    return config.layers * layer + head * (1 if tied else 2)


def is_tied(tensors: Mapping[str, Stored]) -> bool:
    return tensors[_HEAD] is tensors[_EMBEDDING]


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    table = (config.vocabulary, config.hidden)
    shapes: dict[str, tuple[int, ...]] = {_EMBEDDING: table, _HEAD: table, _NORM: (config.hidden,)}
    for layer in range(config.layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (config.hidden,)
        for name, projection in _projections(config).items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (projection.channels, projection.columns)
            if projection.biased:
                shapes[f"model.layers.{layer}.{name}.bias"] = (projection.channels,)
    return shapes


def find_tensors(files: ModelFiles, config: Config) -> dict[str, Stored]:
    """Checks every name and shape before any weight is read."""
    tensors = {name: t for name, t in read_headers(files).items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied and (either := tensors.get(_EMBEDDING) or tensors.get(_HEAD)):
        tensors = {_EMBEDDING: either, _HEAD: either, **tensors}
    check_tensors(files.name, tensors, tensor_shapes(config))
    return tensors


def stored_weights(
    tensors: Mapping[str, Stored], config: Config, backend: Backend, format: Format
) -> Weights:
    """Takes only the first `config.vocabulary` tokens of the embedding and the head."""

    def gain(name: str) -> Tensor:
        return tensors[name][:].to(backend.device, backend.dtype, copy=True)

    def matrix(prefix: str, *parts: list[str]) -> Matrix:
        def stacked(kind: str) -> list[Stacked]:
            return [Stacked([tensors[f"{prefix}{name}_proj.{kind}"] for name in part]) for part in parts]

        biased = f"{prefix}{parts[0][0]}_proj.bias" in tensors
        bias = torch.stack([part[:] for part in stacked("bias")]) if biased else None
        return Matrix(stacked("weight"), format, bias)

    def layer(prefix: str) -> Layer:
        return Layer(
            attention_norm=gain(prefix + "input_layernorm.weight"),
            qkv=matrix(prefix + "self_attn.", ["q", "k", "v"]),
            attention_out=matrix(prefix + "self_attn.", ["o"]),
            mlp_norm=gain(prefix + "post_attention_layernorm.weight"),
            gate_up=matrix(prefix + "mlp.", ["gate"], ["up"]),
            down=matrix(prefix + "mlp.", ["down"]),
        )

    def table(name: str) -> Matrix:
        return Matrix([tensors[name].first_rows(config.vocabulary)], _head_format(format))

    layers = [layer(f"model.layers.{index}.") for index in range(config.layers)]
    head = table(_HEAD)
    embedding = head if is_tied(tensors) else table(_EMBEDDING)
    return Weights(embedding, layers, gain(_NORM), head, weight_bytes(config, backend, format, tied=True))
