"""Matrices and norms that are still on disk, and know how they will be packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Source, Weight
from specfast.backends.formats import FLOAT32, WeightFormat
from specfast.checkpoint.tensors import Layout, StackedTensor, StoredTensor
from specfast.models.weights import ModelWeights


@dataclass(eq=False)
class StoredMatrix:
    """A matrix that is still on disk, and the format that it will be packed in."""

    parts: Sequence[StackedTensor]
    format: WeightFormat
    bias: Sequence[Source] = ()  # There is one for each part, or none.
    dequantized: bool = False  # The checkpoint has quantised it, but its codes cannot be kept.
    rest: "StoredMatrix | None" = None  # This has further channels, which are stored in another way.
    share: float = 1  # One row reads this much of it.

    @classmethod
    def of(
        cls,
        parts: Sequence[StackedTensor],
        format: WeightFormat,
        bias: Sequence[StackedTensor] = (),
        exact: bool = False,
        experts: bool = False,
    ) -> "StoredMatrix":
        """Takes `format` for all that the checkpoint has not quantised, and keeps the codes of the rest.

        With `exact`, what is computed as it is read stays in float32, unless the format is a quantised one.
        The matrices of `experts` have one format, and their columns in order.
        """

        def without_codes(piece: StoredTensor) -> WeightFormat:
            if piece.held_as is None:
                return FLOAT32 if piece.quant_state else format
            if format.group_size:
                return format
            return FLOAT32 if exact else piece.held_as if piece.held_as.group_size else format

        pieces = [piece for part in parts for piece in part.parts]
        layouts = [piece.layout or Layout(without_codes(piece)) for piece in pieces]
        same = next((i for i, each in enumerate(layouts) if not each.matches(layouts[0])), len(pieces))
        if same == len(pieces) and not (experts and layouts[0].order is not None):
            lost = not layouts[0].format.imported and any(piece.quant_state for piece in pieces)
            return cls(parts, layouts[0].format, bias, dequantized=lost)
        if len(parts) == 2 or experts:  # A gate and its up projection run as one, so they need one format.
            widest = max(map(without_codes, pieces), key=lambda each: each.bits)
            return cls(parts, widest, bias, dequantized=any(piece.quant_state for piece in pieces))
        first, rest = (
            cls.of(
                [StackedTensor(*pieces[some])],
                format,
                [StackedTensor(*each.parts[some]) for each in bias],
                exact,
            )
            for some in (slice(same), slice(same, None))
        )
        return replace(first, rest=rest)

    @property
    def pieces(self) -> list["StoredMatrix"]:
        return [self, *(self.rest.pieces if self.rest else ())]

    def size(self, backend: Backend) -> int:
        (channels, columns), order = (
            self.parts[0].shape,
            self.parts[0].order if self.format.imported else None,
        )
        own = backend.weight_bytes(channels, columns if order is None else len(order), self.format)
        return len(self.parts) * own + (self.rest.size(backend) if self.rest else 0)

    def pack(self, backend: Backend, importance: Tensor | None = None) -> Weight:
        bias = torch.stack([part[:] for part in self.bias]) if self.bias else None
        weight = backend.pack(self.parts, self.format, bias, importance)
        return replace(weight, rest=self.rest.pack(backend, importance)) if self.rest else weight


@dataclass(eq=False)
class StoredNorm:
    """A norm that is still on disk."""

    gain: Source
    eps: float
    bias: Source | None = None
    shape: tuple[int, ...] = (-1,)
    adjust: Callable[[Tensor], Tensor] = lambda gain: gain

    def load(self, backend: Backend) -> Norm:
        def read(source: Source) -> Tensor:
            return source[:].to(backend.device, torch.float32, copy=True).view(self.shape)

        return Norm(
            self.adjust(read(self.gain)).contiguous(),
            self.eps,
            None if self.bias is None else read(self.bias),
        )


StoredWeights = ModelWeights[StoredMatrix, StoredNorm]
