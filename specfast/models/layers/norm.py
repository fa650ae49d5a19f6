"""RMS norms and layer norms."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from specfast.models.stored import StoredArray, StoredNorm, WeightReader


@dataclass(frozen=True)
class NormConfig:
    """The gain of a norm is (stored weight + offset) * factor."""

    kind: Literal["rms", "layer"]
    eps: float
    affine: bool = True  # Without this, the norm has no weights.
    offset: float = 0
    factor: float = 1

    def gain(self, stored: Tensor) -> Tensor:
        return (stored + self.offset) * self.factor

    def weights(self, reader: WeightReader, name: str, width: int) -> StoredNorm:
        gain = reader.tensor(f"{name}.weight", width) if self.affine else torch.ones(width)
        bias = None
        if self.kind == "layer":
            bias = StoredArray(reader.tensor(f"{name}.bias", width) if self.affine else torch.zeros(width))
        return StoredNorm(StoredArray(gain, adjust=self.gain), self.eps, bias)


def scaling(factor: float) -> NormConfig:
    """Returns a norm that only multiplies by `factor`, so that no back end needs an op for that.

    In float32, adding a mean square below 2 ** 40 does not change its eps. So it divides by exactly 2 ** 32.
    """
    return NormConfig("rms", eps=2.0**64, affine=False, factor=factor * 2.0**32)
