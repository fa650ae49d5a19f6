"""What torchrun tells a process, and the command that starts several. It does not import PyTorch."""

import os
import shlex

from specfast.errors import SettingError


def _told(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def rank() -> int:
    return _told("RANK", 0)


def leads(ranks: int) -> bool:
    """Whether this process reads the input and shows the output of an engine with so many ranks."""
    return ranks == 1 or rank() == 0


def local_rank() -> int:
    return _told("LOCAL_RANK", 0)


def local_count() -> int:
    """The ranks on this machine, which share its cores and its memory."""
    return _told("LOCAL_WORLD_SIZE", 1)


def command(model: str, count: int, per_machine: int) -> str:
    """For as few machines as have room for so many ranks."""
    each = max(n for n in range(1, per_machine + 1) if count % n == 0)
    machines = f" --nnodes {count // each} --rdzv-backend c10d --rdzv-endpoint HOST" if each < count else ""
    return (
        f"torchrun --nproc-per-node {each}{machines} -m specfast generate {shlex.quote(model)}"
        f' "prompt" --tensor-parallel {count}'
    )


def processes() -> int:
    """0 outside torchrun."""
    return _told("WORLD_SIZE", 0) if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() else 0


def check(model: str, heads: int, counts: list[int], count: int) -> None:
    if count not in counts:
        raise SettingError(
            f"tensor_parallel={count} does not divide the {heads} attention heads of {model}:"
            f" take one of {', '.join(map(str, counts))}"
        )
    if count > 1 and (started := processes()) != count:
        found = f"torchrun started {started}" if started else "this one was not started by torchrun"
        raise SettingError(
            f"tensor_parallel={count} needs {count} processes, but {found}: run"
            f" `{command(model, count, count)}`, or your script in place of `-m specfast ...`"
        )
