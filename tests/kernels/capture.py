"""A strict stand-in for torch.cuda.CUDAGraph, for kernels in the interpreter.

As on a GPU, a capture runs nothing and no Python runs in a replay: it records each launch and tensor
op with the arguments of that moment. Unlike on a GPU, memory that was allocated during a capture is
always spoilt before a replay, as other graphs of the pool may have used it.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_READS = {"tolist", "item", "numpy", "cpu", "__array__", "__int__", "__index__", "__float__", "__bool__"}


class CaptureError(RuntimeError):
    pass


class _OnHost(torch.Tensor):
    """Marks a tensor that has been fetched from the device, and anything made from it."""


class HostReads(TorchFunctionMode):
    """Calls `notice` whenever the host would have to wait for the device."""

    def __init__(self, notice):
        super().__init__()
        self._notice = notice

    def __torch_function__(self, function, types, arguments=(), more=None):
        name = getattr(function, "__name__", "")
        reads = name in _READS and not isinstance(arguments[0], _OnHost)
        if reads:
            self._notice(name)
        result = function(*arguments, **(more or {}))
        return result.as_subclass(_OnHost) if reads and name == "cpu" else result


def _refuse(what):
    raise CaptureError(f"{what} needs the host during a capture")


class _TensorOps(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, op, types, arguments=(), more=None):
        more = more or {}
        if op is torch.ops.aten.lift_fresh.default or {
            torch.Tag.data_dependent_output,
            torch.Tag.dynamic_output_shape,
        } & set(op.tags):
            _refuse(op)
        if op.is_view:
            return op(*arguments, **more)
        arguments, more = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, more))
        if op._schema.is_mutable:
            self._graph.record.append(partial(op, *arguments, **more))
            return more.get("out", arguments[0])
        result = op(*arguments, **more)  # for its shape: a replay spoils it first
        self._graph.scratch.append(result)
        if "empty" not in op.name():
            self._graph.record.append(lambda: result.copy_(op(*arguments, **more)))
        return result


class StrictGraph:
    def __init__(self):
        self.record, self.scratch, self._stack = [], [], ExitStack()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def launch(*arguments, **more):
            frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
            self.record.append(partial(run, *frozen, **more))

        self._stack.enter_context(patch.object(InterpretedFunction, "run", launch))
        # NCCL's kernels can be captured. Gloo's exchanges stand in for them, and are replayed whole.
        self._stack.enter_context(patch("specfast.backends.base.TorchBackend.collective", self.record.append))
        self._stack.enter_context(HostReads(_refuse))
        self._stack.enter_context(_TensorOps(self))

    def capture_end(self):
        self._stack.close()

    def reset(self):
        self.record = None

    def replay(self):
        for tensor in self.scratch:
            tensor.flatten().view(torch.uint8).fill_(0xFF)
        for work in self.record:
            work()


@contextmanager
def strict_graphs():
    """Under this, the engine's own `CudaGraphs` records into the stand-in."""
    with patch.multiple(
        torch.cuda, CUDAGraph=StrictGraph, Stream=str, stream=nullcontext, graph_pool_handle=object
    ):
        yield
