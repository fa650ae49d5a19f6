"""Lets the op suite, which holds float32 tensors on the CPU, test the Triton back end anywhere."""

import copy
import inspect
import math
from unittest.mock import patch

import torch

from specfast.backends.state import ForwardBatch, KVCache, Sampler
from tests.kernels.interpreter import BY_ADDRESS

_GUARD, _PATTERN = 1024, 0xFF  # bytes on each side; they read as NaN, or as -1
_ACTIVATIONS = {
    "x",
    "residual",
    "delta",
    "qkv",
    "out",
    "states",
    "dynamic",
    "gates",
    "other",
    "predecessor",
    "successors",
}
_LOGITS_OUT = {"gather_logits", "rescore"}


class Guarded:
    """Each op gets copies of its tensors on the device, between guard cells, and poisoned scratch."""

    def __init__(self, backend):
        self._backend, self.name, self.dtype = backend, backend.name, backend.dtype
        self.pack, self.weight_bytes = backend.pack, backend.weight_bytes

    def new_cache(self, *arguments):
        cache = self._backend.new_cache(*arguments)
        return KVCache(cache.keys.cpu(), cache.values.cpu(), cache.block_tables, cache.head_dim)

    def buffers(self):
        """Returns the scratch of the last op."""
        return self._backend.scratch.buffers

    def __getattr__(self, name):
        op = getattr(self._backend, name)

        def call(*arguments, **more):
            areas, copies, narrow = (
                [],
                [],
                _ACTIVATIONS - ({"out"} if name in _LOGITS_OUT else {"states"} if name == "recur" else set()),
            )
            BY_ADDRESS.clear()
            self._backend.scratch.buffers.clear()

            def empty(*shape, dtype, device=None):
                size = math.prod(shape) * dtype.itemsize + 2 * _GUARD
                areas.append(torch.full((size,), _PATTERN, dtype=torch.uint8, device=self._backend.device))
                return areas[-1][_GUARD:-_GUARD].view(dtype).view(shape)

            def move(name, value):
                if isinstance(value, torch.Tensor):
                    dtype = self.dtype if name in narrow else value.dtype
                    copies.append((value, empty(*value.shape, dtype=dtype).copy_(value)))
                    return copies[-1][1]
                if hasattr(value, "__dict__"):  # a batch, a sampler, a cache, a norm or a weight
                    value = copy.copy(value)
                    views = ("count", "outputs", "rows") if isinstance(value, ForwardBatch) else ()
                    vars(value).update({k: move(k, v) for k, v in vars(value).items() if k not in views})
                    if views:
                        value.count, value.outputs = value.table[0:1], value.table[1:2]
                        value.rows = value.table[2:].view(value.rows.shape)
                    if isinstance(value, Sampler):
                        addresses = value.proposal_addresses = value.proposal_addresses.clone()
                        for req_index, room in value.proposals.items():
                            BY_ADDRESS.append(move("", room))
                            addresses[req_index] = BY_ADDRESS[-1].data_ptr()
                return value

            given = inspect.signature(op).bind(*arguments, **more).arguments
            moved = {name: move(name, value) for name, value in given.items()}
            with patch("torch.empty", empty):
                op(**moved)
            for area in areas:
                assert (area[:_GUARD] == _PATTERN).all() and (area[-_GUARD:] == _PATTERN).all()
            for original, used in copies:
                original.copy_(used)

        return call
