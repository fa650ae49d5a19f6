"""The ops of the triton back end, each handed to its launcher in kernels/."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from specfast.backends.base import Activation, TorchBackend, Weight
from specfast.kernels import (
    accept,
    add_norm,
    attend,
    commit,
    convolve,
    embed,
    experts,
    gate,
    grow,
    hidden,
    linear,
    logprobs,
    multiply,
    node_logits,
    norm_columns,
    propose,
    recur,
    roots,
    rope_store,
    weights,
)
from specfast.kernels.common import Scratch


class TritonOps(TorchBackend):
    buckets: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
    max_head_dim = 512  # A wider head would outgrow the registers.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.scratch = Scratch(device)
        self.weight_bytes = partial(weights.packed_bytes, dtype=dtype)
        self.pack = partial(weights.pack, dtype=dtype, device=device)
        # These ops take the scratch before the protocol's arguments.
        self.experts = partial(experts.experts, self.scratch, self.buckets[-1])
        self.rescore = partial(node_logits.rescore, self.scratch)
        self.attend = partial(attend.attend, self.scratch)
        self.propose = partial(propose.propose, self.scratch)
        self.accept = partial(accept.accept, self.scratch)
        self.recur = partial(recur.recur, self.scratch)

    def run(self, ops: Callable[[], None]) -> None:
        """Launches the kernels of a whole pass."""
        ops()

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        for first, piece in weight.pieces():
            inputs = (
                x
                if piece.order is None
                else linear.reordered(self.scratch, x, piece.order, count, self.buckets[-1])
            )
            linear.linear(self.scratch, inputs, piece, out, first, count, activation)

    embed = staticmethod(embed.embed)
    add_norm = staticmethod(add_norm.add_norm)
    norm_columns = staticmethod(norm_columns.norm_columns)
    gate = staticmethod(gate.gate)
    multiply = staticmethod(multiply.multiply)
    as_roots = staticmethod(roots.as_roots)
    rope_store = staticmethod(rope_store.rope_store)
    store_hidden = staticmethod(hidden.store_hidden)
    load_hidden = staticmethod(hidden.load_hidden)
    convolve = staticmethod(convolve.convolve)
    gather_logits = staticmethod(node_logits.gather_logits)
    grow = staticmethod(grow.grow)
    commit = staticmethod(commit.commit)
    logprobs = staticmethod(logprobs.logprobs)
