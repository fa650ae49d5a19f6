"""Drafts with DSpark: a DFlash block, to whose logits a Markov head adds a bias for the parent token.

Its confidence head is not run. The planner judges all drafters by their logits and their record.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import MAX_OUTPUTS
from specfast.checkpoint.files import ModelFiles
from specfast.drafters.kinds.dflash import DFlash, DFlashSpec, DFlashWeights, SemiAutoregressive
from specfast.drafters.kinds.dflash_config import has_sign, read_config, signs
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader
from specfast.runtime.target import Target

_KEYS = (
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_alpha",  # This weighs a loss in training.
    "confidence_head_with_markov",
    "projector_type",
)


@dataclass(frozen=True)
class DSparkWeights(DFlashWeights[M, N]):
    markov_embedding: M
    markov_projection: M


@dataclass(frozen=True)
class DSparkSpec(DFlashSpec):
    rank: int  # With 0, there is no Markov head.
    unused: ClassVar[tuple[str, ...]] = (*DFlashSpec.unused, "confidence_head.")

    def read(self, reader: WeightReader) -> DFlashWeights[StoredMatrix, StoredNorm]:
        block = super().read(reader)
        if not self.rank:
            return block
        embedding = reader.tensor("markov_head.markov_w1.weight", self.config.target.vocabulary, self.rank)
        projection = reader.tensor("markov_head.markov_w2.weight", self.config.decoder.vocabulary, self.rank)
        return DSparkWeights(
            **vars(block),
            markov_embedding=reader.matrix(embedding),
            markov_projection=reader.matrix(projection),
        )

    def weight_bytes(self, backend: Backend) -> int:
        bias = 4 * min(backend.buckets[-1], MAX_OUTPUTS) * self.config.decoder.vocabulary
        return super().weight_bytes(backend) + (bias if self.rank else 0)


@register(lambda config: has_sign(signs(config), "DSpark", "dspark", "markov_rank"), priority=-1)
def open_dspark(files: ModelFiles, loader: Loader) -> DrafterSpec:
    architectures = "Qwen3DSparkModel", "DSparkDraftModel", "DFlashDraftModel"
    block, config = read_config(files, loader, architectures, _KEYS, from_anchor=True)
    rank = config.size("markov_rank", 256, least=0)
    if rank and (kind := config.get("markov_head_type", "vanilla")) != "vanilla":
        raise config.refuse(f"the markov_head_type {kind!r} is not supported, only 'vanilla'")
    return DSparkSpec.open(files, loader, block, drafter=DSpark if rank else DFlash, rank=rank)


class DSpark(SemiAutoregressive):
    weights: DSparkWeights[Weight, Norm]

    def __init__(self, spec: DSparkSpec, weights: DSparkWeights[Weight, Norm], target: Target) -> None:
        vocabulary = spec.config.decoder.vocabulary
        self.bytes_per_expansion = target.backend.weight_bytes(vocabulary, spec.rank, spec.format)
        self._bias = target.decoder.logits.new_empty(target.batch.max_outputs, vocabulary)
        super().__init__(spec, weights, target)

    def _child_logits(self, rows: int, out: Tensor) -> None:
        parents = self.buffer("parents", self.weights.markov_embedding.columns)[:rows]
        self.ops.embed(self.weights.markov_embedding, self.batch, parents)
        self.ops.linear(parents, self.weights.markov_projection, self._bias[:rows], self.batch.outputs)
        self.ops.gather_logits(
            self.decoder.logits, self._starts, self._bias[:rows], self.columns, self.batch, out
        )
