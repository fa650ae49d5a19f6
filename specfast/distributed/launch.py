"""Reads torchrun's environment variables and writes its command line, without importing PyTorch."""

import os
import shlex

from specfast.errors import SettingError


def _variable(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def rank() -> int:
    return _variable("RANK", 0)


def is_driver(ranks: int) -> bool:
    """Returns whether this process reads the input and shows the output of an engine of `ranks` ranks."""
    return ranks == 1 or rank() == 0


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def local_world_size() -> int:
    """Returns the number of ranks on this machine, which share its cores and its memory."""
    return _variable("LOCAL_WORLD_SIZE", 1)


def command(model: str, count: int, per_machine: int) -> str:
    """Returns the torchrun command that starts `count` ranks on as few machines as possible."""
    ranks = max(n for n in range(1, per_machine + 1) if count % n == 0)
    machines = f" --nnodes {count // ranks} --rdzv-backend c10d --rdzv-endpoint HOST" if ranks < count else ""
    return (
        f"torchrun --nproc-per-node {ranks}{machines} -m specfast generate {shlex.quote(model)}"
        f' "prompt" --tensor-parallel {count}'
    )


def world_size() -> int:
    """Returns the number of processes that torchrun has started, or 0 outside torchrun."""
    return _variable("WORLD_SIZE", 0) if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() else 0


def check(model: str, heads: int, counts: list[int], count: int) -> None:
    if count not in counts:
        raise SettingError(
            f"tensor_parallel={count} does not divide the {heads} attention heads of {model}:"
            f" take one of {', '.join(map(str, counts))}"
        )
    if count > 1 and (started := world_size()) != count:
        found = f"torchrun started {started}" if started else "this one was not started by torchrun"
        raise SettingError(
            f"tensor_parallel={count} needs {count} processes, but {found}: run"
            f" `{command(model, count, count)}`, or your script in place of `-m specfast ...`"
        )
