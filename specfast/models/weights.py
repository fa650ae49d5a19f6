"""The weights of a decoder, in the shape of its description.

The classes are generic in what stands for a matrix and for a norm: first views of the checkpoint,
which the loader can size, and then what the back end has packed.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from specfast.backends.base import Norm, Weight

M = TypeVar("M")
N = TypeVar("N")


@dataclass(frozen=True)
class RecurrenceWeights(Generic[N]):
    """The taps and the decay are loaded as a norm's gain is."""

    taps: N
    decay: N
    norm: N


@dataclass(frozen=True)
class MixerWeights(Generic[M, N]):
    qkv: M  # A recurrence's also gives the rest of its input.
    qk_norm: N | None
    out: M
    gate: M | None = None
    recurrence: RecurrenceWeights[N] | None = None


@dataclass(frozen=True)
class MlpWeights(Generic[M]):
    up: M
    down: M
    router: M | None = None  # With one, the other two have the channels of all experts.
    shared: "MlpWeights[M] | None" = None


@dataclass(frozen=True)
class LayerWeights(Generic[M, N]):
    """Each norm here precedes its sublayer. In a post-norm model it is that of the sublayer before."""

    mixer_norm: N | None
    mixer: MixerWeights[M, N]
    mlp_norm: N | None
    mlp: MlpWeights[M]
    mixer_result_norm: N | None = None
    mlp_result_norm: N | None = None


@dataclass(frozen=True)
class ModelWeights(Generic[M, N]):
    layers: list[LayerWeights[M, N]]
    norm: N | None
    embedding: M
    head: M | None  # Only rank 0 has one.
    positions: M | None = None
    project_in: M | None = None
    project_out: M | None = None
    bytes_per_pass: int = 0  # A pass reads all weights but the tables that it only looks up.


PackedWeights = ModelWeights[Weight, Norm]
