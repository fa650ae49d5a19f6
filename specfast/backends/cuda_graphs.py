"""Records CUDA graphs. Apart from a few device queries, this is the only code that needs a GPU."""

import threading
from collections.abc import Callable

import torch

from specfast.backends.base import run_in_order

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process


class CudaGraphs:
    """Holds one engine's graphs. They never run at the same time, so their scratch shares one pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self._pool = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []  # A pool cannot be used again once it has no graph.
        self.recording: list[Callable[[], None]] = []  # A capture collects its parts here.

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Captures the ops without running them. The replay runs on the stream that is then current."""
        # This avoids torch.cuda.graph(), which stalls the device and empties the allocator's cache each
        # time. The first capture also makes tensors that later ones write, in or out of inference mode.
        with _CAPTURING, torch.cuda.stream(self._stream), torch.inference_mode(False):
            self._begin()
            try:
                ops()
            finally:
                parts, self.recording = self.recording, []
                self.graphs[-1].capture_end()
        return run_in_order(parts)

    def split(self, work: Callable[[], None]) -> None:
        """Ends the graph and begins another, between which a replay calls `work`."""
        self.graphs[-1].capture_end()
        self.recording.append(work)
        self._begin()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        # The mode "relaxed" lets other threads go on allocating and copying.
        graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
        self.recording.append(graph.replay)
