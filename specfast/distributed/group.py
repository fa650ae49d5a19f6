"""The process group of one engine. Tensors on GPUs travel by NCCL, and all else by gloo."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from specfast.distributed.watchdog import Watchdog
from specfast.errors import SpecfastError, one_line

_FOREVER = timedelta(days=20)  # The watchdog decides when a rank is gone.

Value = TypeVar("Value")


class RankLost(SpecfastError):
    """A rank has ended or cannot be reached, so the group can no longer be used."""


@contextmanager
def _reported() -> Iterator[None]:
    """Decorates an exchange, whose RuntimeError means that a rank is lost."""
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"another rank has ended or cannot be reached ({one_line(error)})") from error


def attempt(work: Callable[[], Value]) -> Value | SpecfastError:
    """Returns the result of `work`, or its error if the ranks are still in sync and can share it."""
    try:
        return work()
    except RankLost:
        raise
    except SpecfastError as error:
        return error


class TensorParallelGroup:
    @_reported()
    def __init__(self, device: torch.device) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        backends = ["gloo", "nccl"] if device.type == "cuda" else ["gloo"]
        # The first group is for the host's tensors, and the last for the device's.
        self._groups: list[Any] = [dist.new_group(backend=name, timeout=_FOREVER) for name in backends]
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Otherwise every rank would open a context on GPU 0.
            # NCCL takes its buffers at the first exchange, which has to precede the measuring of memory.
            local = torch.zeros(1, device=device)
            gathered = torch.zeros(self.count, device=device)
            dist.all_gather_into_tensor(gathered, local, self._groups[-1])
            self.broadcast(local)
        self._watchdog = Watchdog(self._groups[0].group_name, self.rank, self.count)
        self._stop = weakref.finalize(self, self._watchdog.stop)  # It also runs at exit.
        self.before_close: Callable[[], None] = lambda: None
        self.mid_pass = False  # On rank 0, this is True while the others are inside a forward pass.
        self.live_slots = sys.maxsize  # On rank 0, the next pass has no request in a slot from this one on.

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """Encloses any exchange. An exception leaves the other ranks waiting, so it closes the group."""
        if not self._groups:
            raise SpecfastError("this engine is closed, or has lost a rank: make a new one")
        self._watchdog.waiting = True
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._watchdog.waiting = False

    def close(self) -> None:
        self._stop()
        self.before_close()
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.pop())

    @_reported()
    def broadcast_object(self, value: Any = None) -> Any:
        """Returns rank 0's value on every rank."""
        values = [value]
        dist.broadcast_object_list(values, 0, self._groups[0])
        return values[0]

    @_reported()
    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns the values of all ranks, in their order."""
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self._groups[0])
        return values

    def run_on_all(self, work: Callable[[], Value]) -> Value:
        """Returns this rank's result. If the work fails on any rank, all raise that error."""
        outcome = attempt(work)
        for error in filter(
            None, self.all_gather_object(outcome if isinstance(outcome, SpecfastError) else None)
        ):
            raise error
        return cast(Value, outcome)

    @_reported()
    def broadcast(self, *tensors: Tensor) -> None:
        """Overwrites the tensors with those of rank 0."""
        for tensor in tensors:
            dist.broadcast(tensor, 0, self._groups[-1])

    @_reported()
    def broadcast_inputs(self, inputs: list[Tensor], runner: int = 0, bucket: int = 0) -> tuple[int, int]:
        """Sends the inputs of rank 0's next pass to all ranks.

        All but the first have a row for each request slot. With 256 slots the block tables take megabytes, so
        only the live rows travel.

        Returns the number of the pass's runner and its bucket, which is 0 if there is no pass.
        """
        header = torch.tensor([runner, bucket, self.live_slots], device="cpu")
        self.mid_pass = bool(bucket)
        dist.broadcast(header, 0, self._groups[0])
        runner, bucket, slots = header.tolist()
        if bucket:
            self.broadcast(inputs[0], *(table[:slots] for table in inputs[1:]))
        return runner, bucket

    def end_pass(self) -> None:
        self.mid_pass = False

    @_reported()
    def gather(self, local: Tensor, gathered: Tensor, count: Tensor) -> None:
        """Stacks the ranks' rows. A GPU sends the idle ones too, rather than wait to learn the count."""
        live = len(local) if local.is_cuda else int(count)
        if live == len(local):
            dist.all_gather_into_tensor(gathered, local, self._groups[-1])
        elif live:
            dist.all_gather(
                [part[:live] for part in gathered.chunk(self.count)], local[:live], self._groups[-1]
            )


class DryGroup(TensorParallelGroup):
    """Has a group's rank and size, and leaves out the exchanges of a pass. A dry run's rank is alone."""

    def __init__(self, group: TensorParallelGroup) -> None:
        self.rank = group.rank
        self.count = group.count

    def broadcast(self, *tensors: Tensor) -> None:
        pass

    def broadcast_inputs(self, inputs: list[Tensor], runner: int = 0, bucket: int = 0) -> tuple[int, int]:
        return runner, bucket

    def gather(self, local: Tensor, gathered: Tensor, count: Tensor) -> None:
        pass
