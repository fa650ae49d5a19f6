"""The ops of the triton back end, each handed to its launcher in kernels/."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from specfast.backends.base import TorchBackend
from specfast.backends.triton.fusion import Fusion
from specfast.kernels import (
    accept,
    attend,
    commit,
    convolve,
    embed,
    experts,
    grow,
    hidden,
    logprobs,
    multiply,
    node_logits,
    norm_columns,
    propose,
    recur,
    roots,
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
        self._fusion = Fusion(self.scratch, self.buckets[-1])
        self.linear = self._fusion.linear
        self.add_norm = self._fusion.add_norm
        self.rope_store = self._fusion.rope_store
        apart = self._fusion.apart
        self.embed = apart(embed.embed)
        self.norm_columns = apart(norm_columns.norm_columns)
        self.multiply = apart(multiply.multiply)
        self.as_roots = apart(roots.as_roots)
        self.store_hidden = apart(hidden.store_hidden)
        self.load_hidden = apart(hidden.load_hidden)
        self.convolve = apart(convolve.convolve)
        self.gather_logits = apart(node_logits.gather_logits)
        self.grow = apart(grow.grow)
        self.commit = apart(commit.commit)
        self.logprobs = apart(logprobs.logprobs)
        # These ops take the scratch before the protocol's arguments.
        self.experts = apart(partial(experts.experts, self.scratch, self.buckets[-1]))
        self.rescore = apart(partial(node_logits.rescore, self.scratch))
        self.attend = apart(partial(attend.attend, self.scratch))
        self.propose = apart(partial(propose.propose, self.scratch))
        self.accept = apart(partial(accept.accept, self.scratch))
        self.recur = apart(partial(recur.recur, self.scratch))

    def run(self, ops: Callable[[], None]) -> None:
        """Launches the kernels of a whole pass. It must touch the ops' tensors through ops alone."""
        self._fusion.run(ops)

    def collective(self, exchange: Callable[[], None]) -> None:
        self._fusion.flush()
        super().collective(exchange)
