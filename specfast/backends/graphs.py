"""CUDA graphs. With the device queries in select.py and machine.py, this is what only a GPU can run."""

import threading
from collections.abc import Callable

import torch

from specfast.backends.base import in_turn

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process


class Graphs:
    """One engine's graphs. They never run at the same time, so their scratch shares one pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot be used again once it has none
        self.recording: list[Callable[[], None]] = []  # the parts so far, during a capture

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Runs nothing. The replay goes to the stream that is current when it is called."""
        # Not torch.cuda.graph(), which stalls the whole device and empties the allocator's cache each
        # time. The first capture also makes tensors that later ones write, in or out of inference mode.
        with _CAPTURING, torch.cuda.stream(self._stream), torch.inference_mode(False):
            self._begin()
            try:
                ops()
            finally:
                parts, self.recording = self.recording, []
                self._graphs[-1].capture_end()
        return in_turn(parts)

    def split(self, work: Callable[[], None]) -> None:
        """A replay calls `work` at this point, between two graphs."""
        self._graphs[-1].capture_end()
        self.recording.append(work)
        self._begin()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # "relaxed", so that other threads may go on allocating and copying.
        graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
        self.recording.append(graph.replay)
