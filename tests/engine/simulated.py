"""Runs the cpu back end behind the GPU's own queue, on a simulated clock.

Work is done as soon as it is flushed, which is the order that a stream keeps. But uploads are held back until
then, downloads share their buffers, and by the clock a pass only ends later, so that the host has to wait.
"""

import ctypes
from unittest.mock import patch

import numpy as np

from specfast.backends.triton.staging import StagedQueue
from tests import tiny

HOST_SECONDS = 0.1  # The host's work on a round. A pass of the target takes 1.


class SimulatedQueue(StagedQueue):
    def __init__(self, device):
        self.now = self.busy_until = 0.0
        self.events = []  # Each is "launch" or "read", with the number of the download.
        self.ahead = []  # For each round, whether the device was still busy when the host had prepared it.
        self._downloads = 0
        super().__init__(device, lambda _: self._scatter_on_host)

    def _scatter_on_host(self):
        words = self._staged.numpy().view(np.int64)
        header = words[1 : 1 + 2 * words[0]].reshape(-1, 2).tolist()
        source = self._staged.data_ptr() + 8 + 16 * len(header)
        for address, length in header:
            ctypes.memmove(address, source, 4 * length)
            source += 4 * length

    def run(self, seconds):
        self.busy_until = self.mark() + seconds

    def mark(self):
        return max(self.now, self.busy_until)

    def _wait(self, mark):
        self.now = max(self.now, mark)

    def seconds(self, earlier, later):
        assert later <= self.now, "reading this event would wait for the device"
        return later - earlier

    def download(self, *tensors):
        self._downloads += 1
        number, arrays = self._downloads, super().download(*tensors)
        self.events.append(f"launch {number}")
        return lambda: self.events.append(f"read {number}") or arrays()


def simulated_engine(model, row_cost=0.004, **options):
    """Returns an engine and its queue. Each further row of a pass adds the share `row_cost` to its time."""
    with (
        patch("specfast.backends.cpu.backend.Queue", SimulatedQueue),
        patch("specfast.backends.cpu.backend.CpuBackend.cheap_rows", round(min(1 / row_cost, 64))),
    ):
        engine = tiny.core(model, device="cpu", **options)
    stepper = engine.loop.stepper
    queue, schedule = stepper.queue, stepper.scheduler.schedule

    def timed_schedule(batch):
        queue.now += HOST_SECONDS
        work = schedule(batch)
        if work.decodes or work.prefills:
            queue.ahead.append(queue.busy_until > queue.now)
        return work

    def time_passes(runner, seconds):
        replay = runner.replay

        def timed_replay(rows):
            replay(rows)
            queue.run(seconds * (1 + row_cost * (int(runner.decoder.batch.count) - 1)))

        runner.replay = timed_replay

    stepper.scheduler.schedule = timed_schedule
    stepper.planner.clock = lambda: queue.now
    for runner in filter(None, (engine.target.runner, engine.target.aux_runner)):
        time_passes(runner, seconds=1)
    if engine.speculator and engine.speculator.runner:
        time_passes(engine.speculator.runner, seconds=0.1)
    return engine, queue
