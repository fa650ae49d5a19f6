"""Drafts with DFlash2: a DFlash block with convolutions around each sublayer, and a candidate selector.

The selector scores the best few tokens of each row again, given the parent token.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import NODES
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StoredTensor
from specfast.drafters.kinds.dflash import DFlashSpec, DFlashWeights, SemiAutoregressive
from specfast.drafters.kinds.dflash_config import DFlashConfig, has_sign, read_config, signs
from specfast.drafters.kinds.trained import activations
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Shapes, Sublayer, Workspace
from specfast.models.stored import M, N, StoredMatrix, StoredNorm
from specfast.runtime.target import Target

_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_PREDECESSORS, _SUCCESSORS = (f"candidate_selector.{name}_codebook" for name in ("predecessor", "successor"))
_GATES = "candidate_selector.hidden_projection.weight"


@dataclass(frozen=True)
class DFlash2Config(DFlashConfig):
    taps: int = 0
    groups: int = 0  # The channels of a group share the dynamic part of each tap.
    rank: int = 0
    top_k: int = 0

    @property
    def convolutions(self) -> list[str]:
        """The name of each sublayer's convolutions, in the order of a pass."""
        return [
            f"layers.{i}.{kind}_conv"
            for i in range(len(self.decoder.layers))
            for kind in ("attention", "mlp")
        ]


@dataclass(frozen=True)
class DFlash2Weights(DFlashWeights[M, N]):
    tap_projections: list[M]
    predecessors: M
    gates: M


@dataclass(frozen=True)
class DFlash2Spec(DFlashSpec):
    config: DFlash2Config

    def shapes(self) -> Shapes:
        config = self.config
        hidden = config.decoder.hidden
        shapes: Shapes = dict.fromkeys((_PREDECESSORS, _SUCCESSORS), (config.target.vocabulary, config.rank))
        for name in config.convolutions:
            shapes[f"{name}.base_kernel"] = 2, config.taps, hidden
            shapes[f"{name}.kernel_projection.weight"] = 2 * config.taps * config.groups, hidden
        return super().shapes() | shapes | {_GATES: (config.rank, hidden)}

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Accepts the codebooks also as the authors' classes save them."""
        return {
            name.replace("_codebook.weight", "_codebook"): tensor
            for name, tensor in super().select(tensors).items()
        }

    def stored(self) -> DFlash2Weights[StoredMatrix, StoredNorm]:
        return DFlash2Weights(
            **vars(super().stored()),
            tap_projections=[
                self.matrix(f"{name}.kernel_projection.weight") for name in self.config.convolutions
            ],
            predecessors=self.matrix(_PREDECESSORS),
            gates=self.matrix(_GATES),
        )

    def weight_bytes(self, backend: Backend) -> int:
        successors = self.config.target.vocabulary * self.config.rank * backend.dtype.itemsize
        return super().weight_bytes(backend) + successors

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> "DFlash2":
        return DFlash2(self, weights, target)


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
    described = DFlash2Config(
        **vars(block),
        taps=config.size("conv_kernel_size", most=NODES),
        groups=hidden // size,
        rank=config.size("selector_rank"),
        top_k=config.size("selector_top_k", most=NODES),
    )
    return DFlash2Spec.open(files, loader, described)


class _Convolved(Sublayer):
    """Runs a sublayer between two convolutions, both of whose taps follow from its input.

    `static` and `previous` are as in the op `convolve`, and `projection` gives the dynamic taps.
    """

    def __init__(
        self, inner: Sublayer, static: Tensor, projection: Weight, previous: Tensor, workspace: Workspace
    ) -> None:
        super().__init__(workspace)
        self._inner = inner
        self._static = static
        self._projection = projection
        self._previous = previous
        self._dynamic = workspace.buffer("dynamic taps", projection.channels)
        self._before = workspace.buffer("convolved input", workspace.hidden)
        self._after = workspace.buffer("unconvolved result", workspace.hidden)

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        previous, dynamic, before, after = (
            buffer[: len(x)] for buffer in (self._previous, self._dynamic, self._before, self._after)
        )
        self.ops.linear(x, self._projection, dynamic, count)
        self.ops.convolve(x, self._static, dynamic, 0, previous, before, count)
        self._inner.forward(before, cache, after, count)
        self.ops.convolve(after, self._static, dynamic, 1, previous, out, count)


class DFlash2(SemiAutoregressive):
    _weights: DFlash2Weights[Weight, Norm]

    def __init__(self, spec: DFlash2Spec, weights: DFlash2Weights[Weight, Norm], target: Target) -> None:
        backend = target.decoder.backend
        config = spec.config

        def read(name: str, dtype: torch.dtype) -> Tensor:
            return spec.tensors[name][:].to(backend.device, dtype, copy=True)

        self.bytes_per_expansion = 8 * config.target.vocabulary  # It reads and writes a row of logits.
        self._top_k = config.top_k
        self._successors = read(_SUCCESSORS, backend.dtype)
        self._static = [read(f"{name}.base_kernel", torch.float32) for name in config.convolutions]
        self._parents = activations(target, config.rank)
        self._gates = activations(target, config.rank)[: len(target.decoder.logits)]
        self._previous = torch.zeros(len(self._parents), dtype=torch.int64, device=backend.device)
        super().__init__(spec, weights, target)

    def _adapt_decoder(self) -> None:
        self.decoder.needs_all_rows = True  # A convolution reads the row before, which may get no logits.
        taps = zip(self._static, self._weights.tap_projections, strict=True)
        for layer in self.decoder.layers:
            layer.mixer = _Convolved(layer.mixer, *next(taps), self._previous, self.decoder.workspace)
            layer.mlp = _Convolved(layer.mlp, *next(taps), self._previous, self.decoder.workspace)

    def _note_layout(self, owners: np.ndarray, nodes: np.ndarray) -> None:
        rows = np.full((owners.max() + 1, NODES + 1), -1)
        rows[owners, nodes + 1] = np.arange(len(nodes))
        self._queue.upload(self._previous, rows[owners, nodes])

    def _block_pass(self, rows: int) -> None:
        super()._block_pass(rows)
        self._backend.linear(
            self.decoder.hidden[:rows], self._weights.gates, self._gates[:rows], self._whole.outputs
        )

    def _child_logits(self, rows: int, out: Tensor) -> None:
        self._backend.embed(self._weights.predecessors, self._batch, parents := self._parents[:rows])
        block = self.decoder.logits, self._gates, self._starts
        self._backend.rescore(*block, parents[: len(out)], self._successors, self._top_k, self._batch, out)
