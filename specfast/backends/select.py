"""From the engine's arguments to a back end."""

import torch

from specfast import machine
from specfast.backends.base import FLOATS, FORMATS, Backend, Format
from specfast.backends.graphs import Graphs
from specfast.backends.reference import ReferenceBackend
from specfast.errors import SettingError, SpecfastError, one_line
from specfast.notices import log
from specfast.parallel import launch
from specfast.settings import choice, integer

_MAX_THREADS = 1024
_OLDEST_TRITON = (3, 6)
_SLOW_WAY = "or choose the slow backend='reference'"


def pick_dtype(dtype: str | torch.dtype) -> Format | None:
    """None for "auto"."""
    name = FORMATS.get(dtype, dtype) if isinstance(dtype, torch.dtype) else dtype
    choice("dtype", name, ("auto", *FLOATS))
    return next((format for format in FLOATS if format == name), None)


def pick_device(device: str | torch.device, backend: str, parallel: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    try:
        picked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SettingError(
            f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}"
        ) from error
    if parallel and picked.type == "mps":
        raise SettingError("tensor_parallel runs on CUDA devices or on CPUs, not on 'mps'")
    if parallel and picked.type == "cuda" and picked.index is None:
        picked = torch.device("cuda", launch.local_rank())
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (picked.index or 0) >= present.get(picked.type, 0):
        raise SettingError(f"PyTorch finds no device {str(picked)!r} that specfast can use: try device='cpu'")
    if (backend, picked.type) in (("cpu", "cuda"), ("cpu", "mps"), ("triton", "mps")):
        raise SettingError(f"the {backend} back end cannot run on {str(picked)!r}: leave backend on 'auto'")
    if picked.type == "cuda" and picked.index is None:  # another thread may have another current device
        return torch.device("cuda", torch.cuda.current_device())
    return picked


def pick_threads(threads: int | None, parallel: bool) -> int:
    if threads is None:
        return max(machine.cores() // (launch.local_count() if parallel else 1), 1)
    return integer("threads", threads, 1, _MAX_THREADS)


def make_backend(
    name: str, device: torch.device, dtype: Format | None, claimed: str, threads: int, cuda_graphs: bool
) -> Backend:
    """`claimed` is the dtype in the model's config."""
    if name == "auto":
        name = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
        if name == "reference":
            log.warning("there are no tuned kernels for %s: running the reference back end", device.type)
    if name == "cpu":
        return _cpu(dtype, threads)
    activations = FLOATS[_activations(device, dtype, claimed)]
    if name == "triton":
        return _triton(device, activations, cuda_graphs)
    return ReferenceBackend(device, activations)


def _activations(device: torch.device, asked: Format | None, claimed: str) -> Format:
    stored = next((format for format in FLOATS if format == claimed), None)
    if device.type != "cuda":
        return asked or stored or "float32"
    dtype = asked or stored or "bfloat16"
    # Not torch.cuda.is_bf16_supported(), which counts emulation and looks at the current device only.
    if dtype == "bfloat16" and torch.cuda.get_device_capability(device) < (8, 0):
        if asked:
            raise SettingError("this GPU has no bfloat16: leave dtype on 'auto', or set it to 'float16'")
        log.info("this GPU has no bfloat16: running in float16")
        return "float16"
    if dtype == "float32" and not asked:
        log.info("running in float32, as the model is stored: dtype='float16' would use the tensor cores")
    return dtype


def _cpu(dtype: Format | None, threads: int) -> Backend:
    try:
        from specfast.backends.cpu import CpuBackend
    except ImportError as error:
        raise SpecfastError(
            f"the C++ kernels are not built ({one_line(error)}): run `pip install -e .` in the checkout,"
            f" {_SLOW_WAY}"
        ) from error
    return CpuBackend(float32_cache=dtype == "float32", threads=threads)


def _triton(device: torch.device, dtype: torch.dtype, cuda_graphs: bool) -> Backend:
    remedy = f"install Triton 3.6 or newer (PyTorch has it from 2.10 on), {_SLOW_WAY}"
    try:
        import triton
    except ImportError as error:
        raise SpecfastError(f"the GPU kernels need Triton ({one_line(error)}): {remedy}") from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise SpecfastError(f"the GPU kernels do not run on Triton {triton.__version__}: {remedy}")
    # Triton's own functions are made one way or the other when it is imported.
    interpreted = triton.knobs.runtime.interpret and not isinstance(triton.language.sum, triton.JITFunction)
    if device.type == "cpu" and not interpreted:
        raise SettingError(
            "backend='triton' needs a CUDA device: leave backend on 'auto', or, to try the kernels in"
            " Triton's slow interpreter, start Python with TRITON_INTERPRET=1"
        )

    from specfast.backends.triton import TritonBackend

    if interpreted:
        log.warning("TRITON_INTERPRET is set: the kernels run in Triton's interpreter, very slowly")
    return TritonBackend(device, dtype, Graphs(device) if cuda_graphs and not interpreted else None)
