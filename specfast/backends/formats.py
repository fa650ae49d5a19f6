"""The formats in which a back end can hold a matrix."""

from dataclasses import dataclass
from typing import Literal

import torch

Scheme = Literal["symmetric", "zero_point", "offset", "nested", "table", "float8", "float4"]


@dataclass(frozen=True)
class WeightFormat:
    """Describes how a matrix's weights are stored.

    In a quantised format each weight is a code of `bits` bits, and `group_size` neighbouring columns
    of a channel share a scale. The scheme says what the weight is:

        symmetric   (code - 2 ** (bits - 1)) * scale
        zero_point  (code - zero) * scale. The zero point is a byte, which for 4 bits counts in sixteenths.
        offset      code * scale - offset
        nested      The same, but the scale and the offset are each a byte times a factor for 64 columns.
        table       table[code] * scale, with a float32 table from the checkpoint
        float8      The code read as E4M3, times the scale
        float4      The code read as E2M1, times the scale. A scale of type uint8 is E8M0: 2 ** (byte - 127).
    """

    bits: int
    dtype: torch.dtype  # This is the type of the scales, or in an unquantised format of the weights.
    group_size: int = 0  # An unquantised format has no groups.
    scheme: Scheme = "symmetric"
    imported: bool = False  # Its codes come from the checkpoint, and no back end computes them.

    @property
    def factored(self) -> bool:
        """Whether each channel also has a float32 factor. Scales in E4M3 have too little range without."""
        return self.dtype == torch.float8_e4m3fn

    @property
    def planes(self) -> list[tuple[torch.dtype, int]]:
        """The type of each kind of number beside the codes, and how many columns share one."""
        scales = (self.dtype, self.group_size)
        small = (torch.uint8, self.group_size)
        if self.scheme == "nested":
            return [(self.dtype, MAX_GROUP_SIZE)] * 2 + [small] * 2
        return (
            [scales, *{"zero_point": [small], "offset": [scales]}.get(self.scheme, [])]
            if self.group_size
            else []
        )


FLOAT32 = WeightFormat(32, torch.float32)
FLOAT16 = WeightFormat(16, torch.float16)
BFLOAT16 = WeightFormat(16, torch.bfloat16)
INT8 = WeightFormat(8, torch.bfloat16, group_size=64)
INT4 = WeightFormat(4, torch.bfloat16, group_size=32, scheme="zero_point")
TABLE4 = WeightFormat(4, torch.float32, group_size=64, scheme="table", imported=True)
FLOAT8 = WeightFormat(8, torch.float32, group_size=64, scheme="float8", imported=True)
MXFP4 = WeightFormat(4, torch.uint8, group_size=32, scheme="float4", imported=True)
NVFP4 = WeightFormat(4, torch.float8_e4m3fn, group_size=16, scheme="float4", imported=True)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

FLOATS = {format.dtype: format for format in (FLOAT32, FLOAT16, BFLOAT16)}
QUANTIZED = {"int8": INT8, "int4": INT4}  # These are the values of `quantize`.
MAX_GROUP_SIZE = 64  # Every format's group size divides this.
