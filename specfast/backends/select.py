"""Selects a back end by the engine's arguments."""

import torch

from specfast.backends.base import Backend
from specfast.backends.reference.backend import ReferenceBackend
from specfast.backends.triton.cuda_graphs import CudaGraphs
from specfast.distributed import launch
from specfast.errors import SettingError, SpecfastError, one_line
from specfast.settings import choice, integer
from specfast.utils import machine
from specfast.utils.logging import log

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_MAX_THREADS = 1024
_OLDEST_TRITON = (3, 6)
_SOUND_ON_B300 = (3, 9)  # Before it, several dots into one accumulator go wrong on sm_103.
_SLOW_WAY = "or choose the slow backend='reference'"


def pick_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """Returns the type that the argument names, or None for "auto"."""
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    choice("dtype", name, ("auto", *_DTYPES))
    return _DTYPES.get(name)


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
    if picked.type == "cuda" and picked.index is None:  # Another thread may have another current device.
        return torch.device("cuda", torch.cuda.current_device())
    return picked


def pick_threads(threads: int | None, parallel: bool) -> int:
    if threads is None:
        return max(machine.cores() // (launch.local_world_size() if parallel else 1), 1)
    return integer("threads", threads, 1, _MAX_THREADS)


def make_backend(
    name: str, device: torch.device, dtype: torch.dtype | None, claimed: str, threads: int, cuda_graphs: bool
) -> Backend:
    """Builds the back end. `dtype` is the one asked for, and `claimed` the one in the model's config."""
    if name == "auto":
        name = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
        if name == "reference":
            log.warning("there are no tuned kernels for %s: running the reference back end", device.type)
    if name == "cpu":
        return _cpu(dtype, threads)
    activations = _activations(device, dtype, claimed)
    if name == "triton":
        return _triton(device, activations, cuda_graphs)
    return ReferenceBackend(device, activations)


def compiles_kernels(backend: Backend) -> bool:
    """Says whether the back end compiles its kernels as it runs. Triton's interpreter compiles nothing."""
    if backend.name != "triton":
        return False
    from specfast.kernels.common import INTERPRETED

    return not INTERPRETED


def _activations(device: torch.device, asked: torch.dtype | None, claimed: str) -> torch.dtype:
    stored = _DTYPES.get(claimed)
    if device.type != "cuda":
        return asked or stored or torch.float32
    dtype = asked or stored or torch.bfloat16
    # torch.cuda.is_bf16_supported() would count emulation, and looks at the current device only.
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        if asked:
            raise SettingError("this GPU has no bfloat16: leave dtype on 'auto', or set it to 'float16'")
        log.info("this GPU has no bfloat16: running in float16")
        return torch.float16
    if dtype == torch.float32 and not asked:
        log.info("running in float32, as the model is stored: dtype='float16' would use the tensor cores")
    return dtype


def _cpu(dtype: torch.dtype | None, threads: int) -> Backend:
    try:
        from specfast.backends.cpu.backend import CpuBackend
    except ImportError as error:
        raise SpecfastError(
            f"the C++ kernels for CPUs are not built ({one_line(error)}). They need a C++17 compiler and"
            " Python.h: get those (`apt install g++ python3-dev`, and on Windows WSL 2) and run"
            f" `pip install -e .` in the checkout, {_SLOW_WAY}"
        ) from error
    return CpuBackend(float32=dtype == torch.float32, threads=threads)


def _triton(device: torch.device, dtype: torch.dtype, cuda_graphs: bool) -> Backend:
    remedy = f"install Triton 3.6 or newer (PyTorch has it from 2.10 on), {_SLOW_WAY}"
    try:
        import triton
    except ImportError as error:
        raise SpecfastError(f"the GPU kernels need Triton ({one_line(error)}): {remedy}") from error
    if (version := tuple(map(int, triton.__version__.split(".")[:2]))) < _OLDEST_TRITON:
        raise SpecfastError(f"the GPU kernels do not run on Triton {triton.__version__}: {remedy}")
    # Triton's own functions are made one way or the other when it is imported.
    interpreted = triton.knobs.runtime.interpret and not isinstance(triton.language.sum, triton.JITFunction)
    if device.type == "cpu" and not interpreted:
        raise SettingError(
            "backend='triton' needs a CUDA device: leave backend on 'auto', or, to try the kernels in"
            " Triton's slow interpreter, start Python with TRITON_INTERPRET=1"
        )

    try:
        if not interpreted:
            triton.runtime.driver.active.get_current_target()  # This builds Triton's own C module.
    except Exception as error:
        raise SpecfastError(
            f"Triton cannot start ({one_line(error)}). It needs a C compiler, Python.h and the driver's"
            " libcuda.so: on Debian or Ubuntu, run `apt install gcc python3-dev`"
        ) from error

    if not interpreted and version < _SOUND_ON_B300 and torch.cuda.get_device_capability(device) == (10, 3):
        log.warning(
            "Triton %s can miscompile quantised weights for this GPU: install 3.9 or newer",
            triton.__version__,
        )

    from specfast.backends.triton.backend import TritonBackend

    if interpreted:
        log.warning("TRITON_INTERPRET is set: the kernels run in Triton's interpreter, very slowly")
    return TritonBackend(device, dtype, CudaGraphs(device) if cuda_graphs and not interpreted else None)
