"""Multiplies on each instruction set, and prints its name. PyTorch would take minutes to import in qemu."""

import sys
from types import SimpleNamespace

import numpy as np

sys.path.append(sys.argv[1])
import _native


def tensor(array):
    return SimpleNamespace(numpy=lambda: array)


w, x = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
float32 = SimpleNamespace(bits=32, dtype="torch.float32", group_size=0, scheme="symmetric")
int8 = SimpleNamespace(bits=8, dtype="torch.bfloat16", group_size=64, scheme="symmetric", imported=False)
size = 4 * _native.block_bytes(int8)
memory = np.zeros(size + 64, np.uint8)
blocks = tensor(memory[-memory.ctypes.data % 64 :][:size])
weight = SimpleNamespace(
    format=int8, channels=64, columns=64, gated=False, values=blocks, bias=None, order=None, rest=None
)
for name in _native.instruction_sets():
    out, ones = np.zeros_like(x), tensor(np.ones(64, np.float32))
    pack = _native.pack(tensor(w.view(np.uint8)), float32, ones, weight, 0, 0)
    linear = _native.linear(tensor(x), weight, tensor(out), 0, tensor(np.array([64])), "none", True)
    _native.Device(name, 2).run(_native.Program([pack, linear]))
    assert np.abs(out - x @ w.T).max() < 0.5
    print(name)
