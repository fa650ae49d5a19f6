"""Makes Triton's interpreter as strict as a GPU about what it would otherwise hide."""

import dataclasses
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

BY_ADDRESS = []  # A kernel may reach these tensors through addresses that it reads from its arguments.


def _dot_in_order(a, b, total, *_):
    """As on tensor cores, an output depends on its own row and column alone. NumPy's matmul may
    add in another order for another shape."""
    sums = total.data.copy()
    for k in range(a.data.shape[1]):
        sums += a.data[:, k, None] * b.data[k]
    return type(total)(sums, total.dtype.scalar)


def _remembering(owner, name):
    """Caches a pure function of Triton's types, which the interpreter would build anew for each op."""
    function, results = getattr(owner, name), {}

    def remembered(*types):
        key = tuple(map(str, types))
        return results[key] if key in results else results.setdefault(key, function(*types))

    return patch.object(owner, name, remembered)


@contextmanager
def interpreting():
    """Gives `tl.dot` a fixed order, and drops slow steps and idle programs, which change no result."""
    if torch.cuda.is_available():
        pytest.skip("with a GPU the kernels are compiled; `pytest -m gpu` tests them")
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, tl = interpreter.interpreter_builder, interpreter.tl
    from specfast.kernels import tiles

    few_programs = {key: tile._replace(programs=2) for key, tile in tiles.ATTENTION.items()}

    def call(function, *arguments, **more):  # the launch has already set the language up
        return function.rewrite()(*arguments, **more)

    with (
        patch.object(builder, "create_dot", _dot_in_order),
        patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter.InterpretedFunction, "__call__", call),
        patch.dict(tiles.ATTENTION, few_programs),
        _remembering(interpreter, "_get_np_dtype"),
        _remembering(tl.block_type, "with_element_ty"),
        _remembering(tl.block_type, "to_ir"),
    ):
        scope = interpreter._patch_lang(tl.sum.fn)  # what Triton's own functions need, once for all
        try:
            yield
        finally:
            scope.restore()


class _Launch:
    """Records which program has touched each element of a launch's tensors, after how many barriers."""

    MANY = -1

    def __init__(self, tensors):
        self.tensors, self.marks = tensors, {}
        self.program = self.epoch = 0
        self.index, self.counted = None, [0]  # These programs have passed an atomic counter.

    def touch(self, index, pointers, mask, writes):
        if index != self.index:
            self.index, self.program, self.epoch = index, self.program + 1, self.epoch + 1
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        owners = [t for t in self.tensors if t.data_ptr() <= low and high < t.data_ptr() + t.nbytes]
        assert owners, "out of bounds"
        start, cells = owners[0].data_ptr(), (addresses - owners[0].data_ptr()) // owners[0].element_size()
        if start not in self.marks:
            self.marks[start] = np.zeros((4, owners[0].numel()), dtype=np.int32)
        writer, written, reader, read = self.marks[start]
        for who, when in [(writer, written), (reader, read)][: 1 + writes]:
            earlier = self.counted if self.program in self.counted else [0, self.program]
            assert np.isin(who[cells], earlier).all(), "a race between programs"
            assert (when[cells] != self.epoch).all(), "a race between a program's threads: no barrier"
        if writes:
            writer[cells], written[cells] = self.program, self.epoch
        else:
            alone = (reader[cells] == 0) | (reader[cells] == self.program)
            reader[cells], read[cells] = np.where(alone, self.program, self.MANY), self.epoch


@contextmanager
def watching_memory():
    """Fails on an access outside a kernel's arguments, and on any order of accesses that a GPU
    does not promise: between programs, or within one unless a barrier lies in between."""
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, None
    atomic = builder.create_atomic_rmw
    run, load, store = (
        interpreter.InterpretedFunction.run,
        builder.create_masked_load,
        builder.create_masked_store,
    )

    def watched_run(kernel, *arguments, **more):
        nonlocal launch
        launch = _Launch([each for each in arguments if isinstance(each, torch.Tensor)] + BY_ADDRESS)
        return run(kernel, *arguments, **more)

    def watched_load(pointers, mask, other, *more):
        launch.touch(builder.grid_idx, pointers, mask, writes=False)
        loaded = load(pointers, mask, other, *more)
        if other is None:  # a GPU gives anything there, the interpreter zeros
            junk = np.nan if loaded.data.dtype.kind == "f" else np.iinfo(loaded.data.dtype).max
            loaded.data = np.where(mask.data, loaded.data, loaded.data.dtype.type(junk))
        return loaded

    def watched_store(pointers, values, mask, *more):
        launch.touch(builder.grid_idx, pointers, mask, writes=True)
        return store(pointers, values, mask, *more)

    def watched_atomic(*arguments):
        """What a program wrote before a barrier and an atomic is there for those whose atomic comes later."""
        assert all((written != launch.epoch).all() for _, written, *_ in launch.marks.values()), "no barrier"
        launch.counted.append(launch.program)
        return atomic(*arguments)

    def barrier(*_):
        launch.epoch += 1

    with (
        patch.object(interpreter.InterpretedFunction, "run", watched_run),
        patch.multiple(
            builder,
            create_masked_load=watched_load,
            create_masked_store=watched_store,
            create_barrier=barrier,
            create_atomic_rmw=watched_atomic,
        ),
    ):
        yield
