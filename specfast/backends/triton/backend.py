"""The back end that runs the Triton kernels in kernels/. A captured pass is a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from specfast.backends.base import Activation, TorchBackend, Weight
from specfast.backends.queue import Queue
from specfast.backends.triton.cuda_graphs import CudaGraphs
from specfast.backends.triton.staging import CudaQueue, StagedQueue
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
    node_logits,
    norm_columns,
    propose,
    recur,
    rope_store,
    weights,
)
from specfast.kernels.common import Scratch


class TritonBackend(TorchBackend):
    name = "triton"
    buckets: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
    max_head_dim = 256  # A wider head would outgrow the registers.
    cheap_rows = 64

    def __init__(self, device: torch.device, dtype: torch.dtype, graphs: CudaGraphs | None) -> None:
        super().__init__(device, dtype)
        self.graphs = graphs
        self.scratch = Scratch(device)
        self.compilations = 0
        self.queue: Queue = (CudaQueue if device.type == "cuda" else StagedQueue)(device, self.capture)
        self.weight_bytes = partial(weights.packed_bytes, dtype=dtype)
        self.pack = partial(weights.pack, dtype=dtype, device=device)
        # These ops take the scratch before the protocol's arguments.
        self.experts = partial(experts.experts, self.scratch, self.buckets[-1])
        self.rescore = partial(node_logits.rescore, self.scratch)
        self.attend = partial(attend.attend, self.scratch)
        self.propose = partial(propose.propose, self.scratch)
        self.accept = partial(accept.accept, self.scratch)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a replay whose first call runs the ops directly, to compile them, and records them."""
        replay: Callable[[], None] | None = None

        def run() -> None:
            nonlocal replay
            if replay is None:
                self.compilations += 1
                ops()
                replay = self.graphs.record(ops) if self.graphs else ops
            else:
                replay()

        return run

    def close(self) -> None:
        if self.graphs:
            self.graphs.free()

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
    recur = staticmethod(recur.recur)
    rope_store = staticmethod(rope_store.rope_store)
    store_hidden = staticmethod(hidden.store_hidden)
    load_hidden = staticmethod(hidden.load_hidden)
    convolve = staticmethod(convolve.convolve)
    gather_logits = staticmethod(node_logits.gather_logits)
    grow = staticmethod(grow.grow)
    commit = staticmethod(commit.commit)
    logprobs = staticmethod(logprobs.logprobs)
