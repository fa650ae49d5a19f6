"""One engine's ranks, and what they exchange: tensors by NCCL on GPUs, all else by gloo."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from specfast.errors import SpecfastError, one_line
from specfast.parallel.watch import Watch

_FOREVER = timedelta(days=20)  # the watch decides when a rank is gone

Value = TypeVar("Value")


class RankLost(SpecfastError):
    """The ranks are out of step for good."""


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"another rank has ended or cannot be reached ({one_line(error)})") from error


def attempt(work: Callable[[], Value]) -> Value | SpecfastError:
    """The result, or an error that leaves the ranks in step and so can be passed on to them."""
    try:
        return work()
    except RankLost:
        raise
    except SpecfastError as error:
        return error


class Group:
    def __init__(self, device: torch.device) -> None:
        with _reported():
            if not dist.is_initialized():
                dist.init_process_group("gloo")
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
            backends = ["gloo", "nccl"] if device.type == "cuda" else ["gloo"]
            # For the host, and last for the device.
            self._groups: list[Any] = [dist.new_group(backend=name, timeout=_FOREVER) for name in backends]
            self._watch = Watch(self._groups[0].group_name, self.rank, self.count)
        self._stop = weakref.finalize(self, self._watch.stop)  # at exit too
        self.mid_pass = False  # on rank 0

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around any exchange. Whatever escapes from it has left the others waiting, so it ends the group."""
        if not self._groups:
            raise SpecfastError("this engine is closed, or has lost a rank: make a new one")
        self._watch.waiting = True
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._watch.waiting = False

    def close(self) -> None:
        self._stop()
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.pop())

    def value(self, value: Any = None) -> Any:
        """Rank 0's."""
        values = [value]
        with _reported():
            dist.broadcast_object_list(values, 0, self._groups[0])
        return values[0]

    def values(self, value: Any) -> list[Any]:
        """Every rank's."""
        values: list[Any] = [None] * self.count
        with _reported():
            dist.all_gather_object(values, value, self._groups[0])
        return values

    def on_all(self, work: Callable[[], Value]) -> Value:
        """This rank's result. If the work fails on one, all raise that error."""
        own = attempt(work)
        for error in filter(None, self.values(own if isinstance(own, SpecfastError) else None)):
            raise error
        return cast(Value, own)

    def _share(self, *tensors: Tensor) -> None:
        """Overwrites them with rank 0's."""
        with _reported():
            for tensor in tensors:
                dist.broadcast(tensor, 0, self._groups[-1])

    def announce(self, inputs: list[Tensor], bucket: int = 0) -> int:
        """Gives all ranks rank 0's next pass. Bucket 0 stands for none."""
        header, self.mid_pass = torch.tensor([bucket], device="cpu"), bool(bucket)
        with _reported():
            dist.broadcast(header, 0, self._groups[0])
        if int(header):
            self._share(*inputs)
        return int(header)

    def conclude(self, chosen: Tensor) -> None:
        """A pass's last exchange."""
        self._share(chosen)
        self.mid_pass = False

    def gather(self, own: Tensor, every: Tensor, count: Tensor) -> None:
        """Stacks the ranks' rows. A GPU sends the idle ones too, rather than wait to learn the count."""
        live = len(own) if own.is_cuda else int(count)
        with _reported():
            if live == len(own):
                dist.all_gather_into_tensor(every, own, self._groups[-1])
            elif live:
                dist.all_gather(
                    [part[:live] for part in every.chunk(self.count)], own[:live], self._groups[-1]
                )
