"""The formats in which a back end can hold a matrix."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class WeightFormat:
    """Describes how a matrix's weights are stored.

    In a quantised format each weight is a code of `bits` bits, and `group_size` neighbouring columns
    of a channel share a scale. The weight is code * scale, or with a zero point (code - zero) * scale,
    or with a table table[code] * scale.
    """

    bits: int
    dtype: torch.dtype  # This is the type of the scales, or in an unquantised format of the weights.
    group_size: int = 0  # An unquantised format has no groups.
    zero_point: bool = False  # It takes one byte for each group, and counts in sixteenths.
    table: bool = False  # It comes from the checkpoint, and has a float32 value for each code.


FLOAT32 = WeightFormat(32, torch.float32)
FLOAT16 = WeightFormat(16, torch.float16)
BFLOAT16 = WeightFormat(16, torch.bfloat16)
INT8 = WeightFormat(8, torch.bfloat16, group_size=64)
INT4 = WeightFormat(4, torch.bfloat16, group_size=32, zero_point=True)
TABLE4 = WeightFormat(4, torch.float32, group_size=64, table=True)

FLOATS = {format.dtype: format for format in (FLOAT32, FLOAT16, BFLOAT16)}
QUANTIZED = {"int8": INT8, "int4": INT4}  # These are the values of `quantize`.
MAX_GROUP_SIZE = 64  # Every format's group size divides this.
