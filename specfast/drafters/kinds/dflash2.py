"""Drafts with DFlash2: a DFlash block with convolutions around each sublayer, and a candidate selector.

The selector scores the best few tokens of each row again, given the parent token.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import NODES
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StoredTensor
from specfast.drafters.kinds.dflash import DFlashSpec, DFlashWeights, SemiAutoregressive
from specfast.drafters.kinds.dflash_config import has_sign, read_config, signs
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Sublayer, Workspace
from specfast.models.stored import M, N, StoredArray, StoredMatrix, StoredNorm, WeightReader
from specfast.runtime.target import Target

_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_SUCCESSORS = "candidate_selector.successor_codebook"


def _previous_rows(work: Workspace) -> Tensor:
    """Returns the argument `previous` of the op `convolve`, which all convolutions of a pass share."""
    return work.buffer("previous rows", 1, torch.int64).view(-1)


@dataclass(frozen=True)
class _Convolved(Sublayer):
    """Runs a sublayer between two convolutions, both of whose taps follow from its input."""

    inner: Sublayer
    static: Any  # Once loaded, this is as in the op `convolve`.
    projection: Any  # This matrix gives the dynamic taps.

    needs_all_rows = True  # A convolution reads the row before, which may get no logits.

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace) -> None:
        previous = _previous_rows(work)[: len(x)]
        dynamic = work.buffer("dynamic taps", self.projection.channels)[: len(x)]
        before = work.buffer("convolved input", x.shape[1])[: len(x)]
        after = work.buffer("unconvolved result", x.shape[1])[: len(x)]
        work.ops.linear(x, self.projection, dynamic, count)
        work.ops.convolve(x, self.static, dynamic, 0, previous, before, count)
        self.inner.forward(before, cache, after, count, work)
        work.ops.convolve(after, self.static, dynamic, 1, previous, out, count)


@dataclass(frozen=True)
class DFlash2Weights(DFlashWeights[M, N]):
    predecessors: M
    gates: M


@dataclass(frozen=True)
class DFlash2Spec(DFlashSpec):
    taps: int
    groups: int  # The channels of a group share the dynamic part of each tap.
    rank: int
    top_k: int

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Accepts the codebooks also as the authors' classes save them."""
        return {
            name.replace("_codebook.weight", "_codebook"): tensor
            for name, tensor in super().select(tensors).items()
        }

    def read(self, reader: WeightReader) -> DFlash2Weights[StoredMatrix, StoredNorm]:
        hidden = self.config.decoder.hidden
        codebook = self.config.target.vocabulary, self.rank

        def convolved(inner: Sublayer, name: str) -> _Convolved:
            static = reader.tensor(f"{name}.base_kernel", 2, self.taps, hidden)
            dynamic = reader.tensor(f"{name}.kernel_projection.weight", 2 * self.taps * self.groups, hidden)
            return _Convolved(inner, StoredArray(static, static.shape), reader.matrix(dynamic))

        block = super().read(reader)
        for index, layer in enumerate(block.layers):
            block.layers[index] = replace(
                layer,
                mixer=convolved(layer.mixer, f"layers.{index}.attention_conv"),
                mlp=convolved(layer.mlp, f"layers.{index}.mlp_conv"),
            )
        reader.tensor(_SUCCESSORS, *codebook)  # It is required too, but `DFlash2` loads it without packing.
        return DFlash2Weights(
            **vars(block),
            predecessors=reader.matrix(reader.tensor("candidate_selector.predecessor_codebook", *codebook)),
            gates=reader.matrix(
                reader.tensor("candidate_selector.hidden_projection.weight", self.rank, hidden)
            ),
        )

    def weight_bytes(self, backend: Backend) -> int:
        successors = self.config.target.vocabulary * self.rank * backend.dtype.itemsize
        return super().weight_bytes(backend) + successors


@register(lambda config: has_sign(signs(config), "DFlash2", "dflash2", *_DEFAULTS), priority=-1)
def open_dflash2(files: ModelFiles, loader: Loader) -> DrafterSpec:
    block, config = read_config(files, loader, ("DFlash2DraftModel", "DFlashDraftModel"), _DEFAULTS)
    config = config.with_defaults(**_DEFAULTS)
    hidden = block.decoder.hidden
    if hidden % (size := config.size("conv_group_size")):
        raise config.refuse(f"its conv_group_size of {size} does not divide its hidden_size of {hidden}")
    if block.reduced:
        raise config.refuse(
            "DFlash2 needs the target's whole vocabulary, but it has a smaller draft_vocab_size"
        )
    return DFlash2Spec.open(
        files,
        loader,
        block,
        drafter=DFlash2,
        taps=config.size("conv_kernel_size", most=NODES),
        groups=hidden // size,
        rank=config.size("selector_rank"),
        top_k=config.size("selector_top_k", most=NODES),
    )


class DFlash2(SemiAutoregressive):
    weights: DFlash2Weights[Weight, Norm]

    def __init__(self, spec: DFlash2Spec, weights: DFlash2Weights[Weight, Norm], target: Target) -> None:
        self.bytes_per_expansion = 8 * spec.config.target.vocabulary  # It reads and writes a row of logits.
        self._top_k = spec.top_k
        self._successors = spec.tensors[_SUCCESSORS][:].to(
            target.backend.device, target.backend.dtype, copy=True
        )
        self._gates = self._successors.new_empty(target.batch.max_outputs, spec.rank)
        super().__init__(spec, weights, target)

    def _note_layout(self, owners: np.ndarray, nodes: np.ndarray) -> None:
        rows = np.full((owners.max() + 1, NODES + 1), -1)
        rows[owners, nodes + 1] = np.arange(len(nodes))
        self.ops.queue.upload(_previous_rows(self.decoder.work), rows[owners, nodes])

    def _block_pass(self, rows: int) -> None:
        super()._block_pass(rows)
        self.ops.linear(
            self.decoder.hidden[:rows], self.weights.gates, self._gates[:rows], self._whole.outputs
        )

    def _child_logits(self, rows: int, out: Tensor) -> None:
        parents = self.buffer("parents", self.weights.predecessors.columns)[:rows]
        self.ops.embed(self.weights.predecessors, self.batch, parents)
        self.ops.rescore(
            self.decoder.logits,
            self._gates,
            self._starts,
            parents[: len(out)],
            self._successors,
            self._top_k,
            self.batch,
            out,
        )
