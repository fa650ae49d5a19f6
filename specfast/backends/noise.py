"""Random numbers as a function of (seed, position, stream, token id), the same in every back end.

Nothing is consumed by a draw, so a position's token does not depend on how the engine got there.
"""

from enum import IntEnum
from typing import TypeVar

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


class Stream(IntEnum):
    DRAW = 0  # The target draws with this stream, and a drafter shares it in order to match.
    PROPOSAL = 1  # Rejection sampling needs three independent streams, from here on.
    TEST = 2
    REDRAW = 3


def _scramble(x: _Bits) -> _Bits:
    """Applies a bijection of 32-bit words, with the constants of the public-domain hash lowbias32."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def uniform(seed: int, position: int, stream: Stream, size: int, device: torch.device) -> Tensor:
    """Returns a number strictly between 0 and 1 for each token id below `size`."""
    low = seed & _WORD
    high = seed >> 32 & _WORD
    counter = position * 4 + stream
    first = _scramble(_scramble(_scramble(low ^ 0x9E3779B9) + high) ^ counter)
    second = _scramble(_scramble(_scramble(high ^ 0x85EBCA6B) + counter) ^ low)
    bits = _scramble(_scramble(torch.arange(size, device=device) ^ first) + second)
    return (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)


def gumbel(seed: int, position: int, stream: Stream, size: int, device: torch.device) -> Tensor:
    """Returns noise that, added to logits, makes their argmax a draw from their softmax."""
    return -(-torch.log1p(-uniform(seed, position, stream, size, device))).log()
