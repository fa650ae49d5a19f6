"""Runs an acceptance head on the draft model's last hidden state."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specfast.backends.base import Weight
from specfast.heads.files import Head
from specfast.models.decoder import Decoder
from specfast.settings import AcceptanceHead


class Judge:
    def __init__(self, decoder: Decoder) -> None:
        backend = decoder.backend
        self._decoder = decoder
        self._term = torch.empty(1, decoder.config.hidden, dtype=backend.dtype, device=backend.device)
        self._logits = torch.empty(1, 2, dtype=torch.float32, device=backend.device)
        self._one = torch.ones(1, dtype=torch.int64, device=backend.device)
        self._packed: WeakKeyDictionary[Head, tuple[Weight, Weight]] = WeakKeyDictionary()

    def __call__(self, setting: AcceptanceHead, row: int) -> Tensor:
        """The two logits for a row of the last pass. That row's hidden state is used up."""
        decoder, head = self._decoder, setting._head
        ops, x, count = decoder.backend, decoder.hidden[row : row + 1], self._one
        if head not in self._packed:
            self._packed[head] = self._pack(head)
        block, output = self._packed[head]
        for _ in range(head.blocks):
            ops.linear(x, block, self._term, count, "silu")
            ops.add_norm(x, self._term, None, x, count)
        ops.linear(x, output, self._logits, count)
        return self._logits[0]

    def _pack(self, head: Head) -> tuple[Weight, Weight]:
        def pack(weight: Tensor, bias: Tensor) -> Weight:
            return self._decoder.backend.pack([weight], "float32", bias[None])

        return head.block and pack(*head.block), pack(*head.output)
