"""The Triton back end's queue, which joins a round's uploads into one copy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.queue import Queue, Values
from specfast.kernels.scatter import scatter

_BYTES = 4 << 20  # A buffer has room for the largest round's trees, or a new request's sampler state.
_NUMPY = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class StagedQueue(Queue):
    """Sends uploads through one buffer on the host and one on the device, from which a kernel scatters them.

    In the interpreter it works as on a GPU, but has nothing to wait for.
    """

    asynchronous = True

    def __init__(
        self, device: torch.device, capture: Callable[[Callable[[], None]], Callable[[], None]]
    ) -> None:
        super().__init__(device)
        self._out, *inboxes = torch.empty(
            3, _BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
        )
        self._out_words = self._out.numpy().view(np.int32)
        # Downloads use two buffers in turn, since a round's starts before the last round's is read.
        self._inboxes = cycle([(inbox, inbox.numpy()) for inbox in inboxes])
        self._staged = torch.zeros(_BYTES, dtype=torch.uint8, device=device)
        self._scatter = capture(partial(scatter, self._staged.view(torch.int64)))
        # Each upload has its tensor, its offset in bytes, and its words.
        self._pending: list[tuple[Tensor, int, np.ndarray]] = []
        self._bytes = 8
        self._sent = self.mark()

    def _wait(self, mark: Any) -> None:
        """Waits until the device has reached a mark."""

    def upload(self, tensor: Tensor, values: Values, start: int = 0) -> None:
        array = np.array(values, dtype=_NUMPY[tensor.dtype])
        assert start + len(array) <= tensor.numel(), "an upload lies outside its tensor"
        words = array.view(np.int32)
        most = _BYTES // 8
        for first in range(0, len(words), most):
            piece = words[first : first + most]
            if self._bytes + 16 + piece.nbytes > _BYTES:
                self.flush()
            self._bytes += 16 + piece.nbytes
            self._pending.append((tensor, start * array.itemsize + 4 * first, piece))

    def flush(self) -> None:
        if not (pending := self._pending):
            return
        header = [len(pending)]
        for tensor, offset, words in pending:
            header += tensor.data_ptr() + offset, len(words)
        parts = [np.array(header, dtype=np.int64).view(np.int32), *(words for *_, words in pending)]
        size = sum(part.nbytes for part in parts)
        self._wait(self._sent)
        np.concatenate(parts, out=self._out_words[: size // 4])
        self._staged[:size].copy_(self._out[:size], non_blocking=True)
        self._sent = self.mark()
        self._scatter()
        self._pending = []
        self._bytes = 8

    def download(self, *tensors: Tensor) -> Callable[[], list[np.ndarray]]:
        inbox, inbox_bytes = next(self._inboxes)
        starts = list(accumulate((-(-tensor.nbytes // 8) * 8 for tensor in tensors), initial=0))
        for tensor, start in zip(tensors, starts, strict=False):
            inbox[start : start + tensor.nbytes].copy_(tensor.view(-1).view(torch.uint8), non_blocking=True)
        done = self.mark()

        def arrays() -> list[np.ndarray]:
            self._wait(done)
            return [
                np.ndarray(tensor.shape, _NUMPY[tensor.dtype], inbox_bytes, start).copy()
                for tensor, start in zip(tensors, starts, strict=False)
            ]

        return arrays


class CudaQueue(StagedQueue):
    """Keeps all work of an engine on the stream that was current when the engine was made."""

    def __init__(
        self, device: torch.device, capture: Callable[[Callable[[], None]], Callable[[], None]]
    ) -> None:
        self._stream = torch.cuda.current_stream(device)
        super().__init__(device, capture)

    def _wait(self, mark: torch.cuda.Event) -> None:
        mark.synchronize()

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def seconds(self, earlier: torch.cuda.Event, later: torch.cuda.Event) -> float:
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1e3

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def check(self) -> None:
        self._stream.synchronize()  # Waiting for the whole device would spoil another engine's capture.
