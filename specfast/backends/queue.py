"""Carries numbers between the host and a device, in order with the device's passes."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.state import write

Values = Sequence[float] | np.ndarray


class Queue:
    """Serves a back end whose ops have ended when they return."""

    asynchronous = False  # If this is True, the host is free while a pass runs.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, tensor: Tensor, values: Values, start: int = 0) -> None:
        """Writes into a tensor from the flat index `start` on. Passes after the next `flush` see it."""
        if tensor.is_cpu:
            tensor.numpy().reshape(-1)[start : start + len(values)] = values
        else:
            write(tensor.view(-1), values, start)

    def flush(self) -> None:
        """Sends what `upload` has held back."""

    def download(self, *tensors: Tensor) -> Callable[[], list[np.ndarray]]:
        """Starts to copy tensors to the host. The function waits for the copies, once, and returns them.

        At most one other download may start before that function is called.
        """
        arrays = [tensor.cpu().numpy().copy() for tensor in tensors]
        return lambda: arrays

    def mark(self) -> Any:
        """Returns the moment at which the device ends the work that it has been given so far."""
        return time.perf_counter()

    def seconds(self, earlier: Any, later: Any) -> float:
        """Returns the time between two marks."""
        return float(later - earlier)

    def current(self) -> AbstractContextManager[Any]:
        """Makes the calling thread's ops join this queue."""
        return nullcontext()

    def check(self) -> None:
        """Waits for the device, and raises if it can no longer be used."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
