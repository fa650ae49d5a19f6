"""From the engine's arguments to a back end."""

import torch

from specfast import machine
from specfast.backends.base import FLOATS, FORMATS, Backend, Format
from specfast.backends.reference import ReferenceBackend
from specfast.errors import SettingError, SpecfastError, one_line
from specfast.notices import log
from specfast.settings import choice, integer

_MAX_THREADS = 1024


def pick_dtype(dtype: str | torch.dtype) -> Format | None:
    """None for "auto"."""
    name = FORMATS.get(dtype, dtype) if isinstance(dtype, torch.dtype) else dtype
    choice("dtype", name, ("auto", *FLOATS))
    return next((format for format in FLOATS if format == name), None)


def pick_device(device: str | torch.device, backend: str) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu")
    try:
        picked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SettingError(
            f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}"
        ) from error
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (picked.index or 0) >= present.get(picked.type, 0):
        raise SettingError(f"PyTorch finds no device {str(picked)!r} that specfast can use: try device='cpu'")
    if backend == "cpu" and picked.type != "cpu":
        raise SettingError(f"the cpu back end cannot run on {str(picked)!r}: leave backend on 'auto'")
    return picked


def pick_threads(threads: int | None) -> int:
    return machine.cores() if threads is None else integer("threads", threads, 1, _MAX_THREADS)


def make_backend(
    name: str, device: torch.device, dtype: Format | None, claimed: str, threads: int
) -> Backend:
    """`claimed` is the dtype in the model's config."""
    if name == "reference" or device.type != "cpu":
        if name == "auto":
            log.warning("there are no tuned kernels for %s: running the reference back end", device.type)
        stored = next((format for format in FLOATS if format == claimed), None)
        return ReferenceBackend(device, FLOATS[dtype or stored or "float32"])
    try:
        from specfast.backends.cpu import CpuBackend
    except ImportError as error:
        raise SpecfastError(
            f"the C++ kernels are not built ({one_line(error)}): run `pip install -e .` in the checkout,"
            " or choose the slow backend='reference'"
        ) from error
    return CpuBackend(float32_cache=dtype == "float32", threads=threads)
