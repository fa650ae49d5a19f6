"""The choices of tiles, which change a kernel's speed and never a bit of its results.

They are reasoned for an H100 and have not been measured. `benchmarks/gpu_check.py --tune` prints the
table that is best on the GPU at hand. The launchers shrink a choice that a chip has no room for.
"""

from typing import NamedTuple


class LinearTile(NamedTuple):
    rows: int
    channels: int
    warps: int
    stages: int  # This many blocks of columns are in flight.
    split_k: bool = False  # With True, each segment of the columns has a program of its own.


class AttentionTile(NamedTuple):
    queries: int  # 64 or 128
    stages: int  # Looking pages up takes half of them, so five keep two or three tiles of keys in flight.
    programs: int  # Each tile of queries gets as many workers as bring the launch to this many programs.
    fold: bool = False  # With True, one program takes all splits of a row, and merges them in registers.


# The key says whether the weight is quantised, whether it is gated, and the most rows. Up to 64 rows, two
# programs fit the shared memory of a multiprocessor, so that 224 or 256 of them run as one wave.
LINEAR = {
    (False, False, 16): LinearTile(16, 64, 4, 8, True),
    (False, False, 32): LinearTile(32, 64, 4, 8, True),
    (False, False, 64): LinearTile(64, 64, 4, 6, True),
    (False, False, 256): LinearTile(64, 128, 8, 6, True),
    (False, False, 2048): LinearTile(128, 128, 8, 5),
    (False, True, 16): LinearTile(16, 64, 4, 6),
    (False, True, 32): LinearTile(32, 64, 4, 5),
    (False, True, 64): LinearTile(64, 64, 4, 4),
    (False, True, 256): LinearTile(128, 128, 8, 4),
    (False, True, 2048): LinearTile(128, 128, 8, 4),
    (True, False, 16): LinearTile(16, 64, 4, 6, True),
    (True, False, 32): LinearTile(32, 64, 4, 6, True),
    (True, False, 64): LinearTile(64, 64, 4, 4, True),
    (True, False, 256): LinearTile(64, 128, 8, 4, True),
    (True, False, 2048): LinearTile(128, 128, 8, 4),
    (True, True, 16): LinearTile(16, 64, 4, 5),
    (True, True, 32): LinearTile(32, 64, 4, 4),
    (True, True, 64): LinearTile(64, 64, 4, 3),
    (True, True, 256): LinearTile(64, 128, 8, 4),
    (True, True, 2048): LinearTile(64, 128, 8, 4),
}
# The key is the most rows.
ATTENTION = {256: AttentionTile(64, 5, 512), 2048: AttentionTile(128, 5, 2048, True)}
# Up to this many rows, a matmul's last programs also do the op that follows it. With more, those few programs
# would take longer than a kernel that has one for each row.
FUSED_ROWS = {"add_norm": 4, "rope_store": 256}
# From Hopper on, a kernel can start while the one before it ends. That needs a driver for CUDA 12.3.
DEPENDENT_LAUNCH = False


def linear_key(quantised: bool, gated: bool, rows: int) -> tuple[bool, bool, int]:
    keys = sorted(key for key in LINEAR if key[:2] == (quantised, gated))
    return next((key for key in keys if key[2] >= rows), keys[-1])


def attention_key(rows: int) -> int:
    return min((most for most in ATTENTION if most >= rows), default=max(ATTENTION))
