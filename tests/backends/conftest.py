import pytest
import torch

from specfast import _native
from specfast.backends.cpu import CpuBackend
from specfast.backends.reference import ReferenceBackend


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=_native.instruction_sets())
def cpu(request):
    return CpuBackend(float32_cache=True, threads=2, isa=request.param)


@pytest.fixture
def reference():
    return ReferenceBackend(torch.device("cpu"), torch.float32)


@pytest.fixture(params=[*_native.instruction_sets(), "reference"])
def backend(request, reference):
    if request.param == "reference":
        return reference
    return CpuBackend(float32_cache=True, threads=2, isa=request.param)
