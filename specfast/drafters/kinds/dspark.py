"""Drafts with DSpark: a DFlash block, to whose logits a Markov head adds a bias for the parent token.

Its confidence head is not run. The planner judges all drafters by their logits and their record.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import MAX_OUTPUTS
from specfast.checkpoint.files import ModelFiles
from specfast.drafters.kinds.dflash import DFlash, DFlashSpec, DFlashWeights, SemiAutoregressive
from specfast.drafters.kinds.dflash_config import DFlashConfig, has_sign, read_config, signs
from specfast.drafters.kinds.trained import activations
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.models.layers.base import Shapes
from specfast.models.stored import M, N, StoredMatrix, StoredNorm
from specfast.runtime.target import Target

_KEYS = (
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
    "projector_type",
)
_EMBEDDING, _PROJECTION = (f"markov_head.markov_w{index}.weight" for index in (1, 2))


@dataclass(frozen=True)
class DSparkConfig(DFlashConfig):
    rank: int = 0  # With 0, there is no Markov head.


@dataclass(frozen=True)
class DSparkWeights(DFlashWeights[M, N]):
    markov_embedding: M
    markov_projection: M


@dataclass(frozen=True)
class DSparkSpec(DFlashSpec):
    config: DSparkConfig
    unused: ClassVar[tuple[str, ...]] = (*DFlashSpec.unused, "confidence_head.")

    def shapes(self) -> Shapes:
        rank = self.config.rank
        markov: Shapes = {
            _EMBEDDING: (self.config.target.vocabulary, rank),
            _PROJECTION: (self.config.decoder.vocabulary, rank),
        }
        return super().shapes() | (markov if rank else {})

    def stored(self) -> DFlashWeights[StoredMatrix, StoredNorm]:
        if not self.config.rank:
            return super().stored()
        return DSparkWeights(
            **vars(super().stored()),
            markov_embedding=self.matrix(_EMBEDDING),
            markov_projection=self.matrix(_PROJECTION),
        )

    def weight_bytes(self, backend: Backend) -> int:
        bias = 4 * min(backend.buckets[-1], MAX_OUTPUTS) * self.config.decoder.vocabulary
        return super().weight_bytes(backend) + (bias if self.config.rank else 0)

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> DFlash:
        return (DSpark if self.config.rank else DFlash)(self, weights, target)


@register(lambda config: has_sign(signs(config), "DSpark", "dspark", "markov_rank"), priority=-1)
def open_dspark(files: ModelFiles, loader: Loader) -> DrafterSpec:
    architectures = "Qwen3DSparkModel", "DSparkDraftModel", "DFlashDraftModel"
    block, config = read_config(files, loader, architectures, _KEYS, from_anchor=True)
    rank = config.size("markov_rank", 256, least=0)
    if rank and (kind := config.get("markov_head_type", "vanilla")) != "vanilla":
        raise config.refuse(f"the markov_head_type {kind!r} is not supported, only 'vanilla'")
    return DSparkSpec.open(files, loader, DSparkConfig(**vars(block), rank=rank))


class DSpark(SemiAutoregressive):
    def __init__(self, spec: DSparkSpec, weights: DSparkWeights[Weight, Norm], target: Target) -> None:
        backend = target.decoder.backend
        rank = spec.config.rank
        vocabulary = spec.config.decoder.vocabulary
        self.bytes_per_expansion = backend.weight_bytes(vocabulary, rank, spec.format)
        self._markov = weights
        self._parents = activations(target, rank)
        self._bias = torch.empty(
            len(target.decoder.logits), vocabulary, dtype=torch.float32, device=backend.device
        )
        super().__init__(spec, weights, target)

    def _child_logits(self, rows: int, out: Tensor) -> None:
        ops = self._backend
        batch = self._batch
        parents = self._parents[:rows]
        bias = self._bias[:rows]
        ops.embed(self._markov.markov_embedding, batch, parents)
        ops.linear(parents, self._markov.markov_projection, bias, batch.outputs)
        ops.gather_logits(self.decoder.logits, self._starts, bias, self._columns, batch, out)
