"""Fixtures for each back end: `backend` is any, `tuned` any but the reference, `cpu` the C++ kernels."""

from contextlib import ExitStack

import pytest
import torch

from specfast.backends.reference.backend import ReferenceBackend
from tests.backends.guarded import Guarded
from tests.backends.helpers import CPU, INSTRUCTION_SETS, TUNED
from tests.kernels.interpreter import interpreting, watching_memory


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    return ReferenceBackend(CPU, torch.float32)


@pytest.fixture
def make(reference, monkeypatch):
    def backend(name):
        if name == "reference":
            return reference
        if name in INSTRUCTION_SETS:
            from specfast.backends.cpu.backend import CpuBackend

            monkeypatch.setenv("SPECFAST_ISA", name)
            return CpuBackend(float32=True, threads=2)
        place, dtype = name.split("-")
        if place == "interpreter":
            stack.enter_context(interpreting())
            stack.enter_context(watching_memory())
        from specfast.backends.triton.backend import TritonBackend

        device = CPU if place == "interpreter" else torch.device("cuda", 0)
        return Guarded(TritonBackend(device, getattr(torch, dtype), None))

    with ExitStack() as stack:
        yield backend


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request, make):
    return make(request.param)


@pytest.fixture(params=TUNED)
def tuned(request, make):
    return make(request.param)


@pytest.fixture(params=[*TUNED, "reference"])
def backend(request, make):
    return make(request.param)
