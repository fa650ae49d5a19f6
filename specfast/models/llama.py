"""Where a Llama checkpoint keeps the decoder's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specfast.backends.base import Backend, Format, HeadNorm
from specfast.models.checkpoint import Stacked, Stored, check_tensors, read_headers
from specfast.models.config import Config
from specfast.models.decoder import Layer, Weights
from specfast.models.files import ModelFiles
from specfast.models.packing import Matrix

_EMBEDDING, _HEAD, _NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
_LAYERS = "model.layers."
_HEAD_NORMS = "self_attn.q_norm.weight", "self_attn.k_norm.weight"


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


def layer_bytes(config: Config, backend: Backend, format: Format) -> int:
    """Of all layers together."""
    layer = sum(backend.weight_bytes(p.channels, p.columns, format) for p in _projections(config).values())
    return config.layers * layer


def weight_bytes(config: Config, backend: Backend, format: Format, tied: bool) -> int:
    head = backend.weight_bytes(config.vocabulary, config.hidden, _head_format(format))
    return layer_bytes(config, backend, format) + head * (1 if tied else 2)


def is_tied(tensors: Mapping[str, Stored]) -> bool:
    return tensors[_HEAD] is tensors[_EMBEDDING]


def layer_shapes(config: Config, prefix: str) -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        layer[f"{norm}.weight"] = (config.hidden,)
    for name, projection in _projections(config).items():
        layer[f"{name}.weight"] = (projection.channels, projection.columns)
        if projection.biased:
            layer[f"{name}.bias"] = (projection.channels,)
    if config.head_norm:
        layer |= dict.fromkeys(_HEAD_NORMS, (config.head_dim,))
    return {
        f"{prefix}{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()
    }


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    table = (config.vocabulary, config.hidden)
    return {_EMBEDDING: table, _HEAD: table, _NORM: (config.hidden,), **layer_shapes(config, _LAYERS)}


def find_tensors(files: ModelFiles, config: Config) -> dict[str, Stored]:
    """Checks every name and shape before any weight is read."""
    tensors = {name: t for name, t in read_headers(files).items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied and (either := tensors.get(_EMBEDDING) or tensors.get(_HEAD)):
        tensors = {_EMBEDDING: either, _HEAD: either, **tensors}
    check_tensors(files.name, tensors, tensor_shapes(config))
    return tensors


@dataclass(frozen=True)
class Reader:
    """Loads the small tensors, and leaves each matrix on disk."""

    tensors: Mapping[str, Stored]
    config: Config
    backend: Backend
    format: Format

    def gain(self, name: str) -> Tensor:
        return self.tensors[name][:].to(self.backend.device, self.backend.dtype, copy=True)

    def matrix(self, prefix: str, *parts: list[str]) -> Matrix:
        def stacked(kind: str) -> list[Stacked]:
            return [Stacked([self.tensors[f"{prefix}{name}_proj.{kind}"] for name in part]) for part in parts]

        biased = f"{prefix}{parts[0][0]}_proj.bias" in self.tensors
        bias = torch.stack([part[:] for part in stacked("bias")]) if biased else None
        return Matrix(stacked("weight"), self.format, bias)

    def layers(self, prefix: str) -> list[Layer]:
        return [self._layer(f"{prefix}{index}.") for index in range(self.config.layers)]

    def _layer(self, prefix: str) -> Layer:
        head_norm = None
        if self.config.head_norm:
            gains = torch.stack([self.gain(prefix + name) for name in _HEAD_NORMS])
            head_norm = HeadNorm(gains.float(), self.config.eps)
        return Layer(
            attention_norm=self.gain(prefix + "input_layernorm.weight"),
            qkv=self.matrix(prefix + "self_attn.", ["q", "k", "v"]),
            head_norm=head_norm,
            attention_out=self.matrix(prefix + "self_attn.", ["o"]),
            mlp_norm=self.gain(prefix + "post_attention_layernorm.weight"),
            gate_up=self.matrix(prefix + "mlp.", ["gate"], ["up"]),
            down=self.matrix(prefix + "mlp.", ["down"]),
        )


def stored_weights(
    tensors: Mapping[str, Stored], config: Config, backend: Backend, format: Format
) -> Weights:
    """Takes only the first `config.vocabulary` tokens of the embedding and the head."""

    def table(name: str) -> Matrix:
        return Matrix([tensors[name].first_rows(config.vocabulary)], _head_format(format))

    reader, head = Reader(tensors, config, backend, format), table(_HEAD)
    embedding = head if is_tied(tensors) else table(_EMBEDDING)
    per_pass = weight_bytes(config, backend, format, tied=True)
    return Weights(embedding, reader.layers(_LAYERS), reader.gain(_NORM), head, per_pass)
