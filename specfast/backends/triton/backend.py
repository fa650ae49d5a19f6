"""The back end that runs the Triton kernels in kernels/. A captured pass is a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch

from specfast.backends.queue import Queue
from specfast.backends.triton.cuda_graphs import CudaGraphs
from specfast.backends.triton.ops import TritonOps
from specfast.backends.triton.staging import CudaQueue, StagedQueue


class TritonBackend(TritonOps):
    name = "triton"
    cheap_rows = 64

    def __init__(self, device: torch.device, dtype: torch.dtype, graphs: CudaGraphs | None) -> None:
        super().__init__(device, dtype)
        self.graphs = graphs
        self.queue: Queue = (CudaQueue if device.type == "cuda" else StagedQueue)(device, self.capture)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a replay whose first call runs the ops directly, and then records them.

        That run loads their kernels and makes their scratch, which a capture cannot do.
        """
        launches = partial(self.run, ops)
        replay: Callable[[], None] | None = None

        def run() -> None:
            nonlocal replay
            if replay is None:
                launches()
                replay = self.graphs.record(launches) if self.graphs else launches
            else:
                replay()

        return run

    def close(self) -> None:
        if self.graphs:
            self.graphs.free()
