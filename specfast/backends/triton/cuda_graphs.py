"""Records CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from specfast.utils.machine import CAPTURING


@contextmanager
def _no_collections() -> Iterator[None]:
    """Keeps the garbage collector from freeing an old engine's graph, which would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaGraphs:
    """Holds one engine's graphs. They never run at the same time, so what they allocate shares one pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self._pool = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []  # A pool cannot be used again once it has no graph.

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Captures the ops without running them. The replay runs on the stream that is then current."""
        # This avoids torch.cuda.graph(), which stalls the device and empties the allocator's cache each
        # time. The first capture also makes tensors that later ones write, in or out of inference mode.
        with CAPTURING, _no_collections(), torch.cuda.stream(self._stream), torch.inference_mode(False):
            graph = torch.cuda.CUDAGraph()
            self.graphs.append(graph)
            # The mode "relaxed" lets other threads go on allocating and copying.
            graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
            try:
                ops()
            finally:
                graph.capture_end()
        return graph.replay

    def free(self) -> None:
        with CAPTURING:
            while self.graphs:
                self.graphs.pop().reset()
