from contextlib import ExitStack

import pytest

from specfast.backends import select
from specfast.backends.triton.cuda_graphs import CudaGraphs
from tests import tiny
from tests.kernels.capture import strict_graphs
from tests.kernels.interpreter import interpreting


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """On the CPU the kernels are interpreted, and graphs are the stand-in's."""
    with ExitStack() as stack:
        if request.param == "cpu":
            stack.enter_context(interpreting())
            stack.enter_context(strict_graphs())
        yield request.param


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """This model is smaller than the other tests', as the interpreter's time grows with the programs."""
    shape = {"hidden_size": 42, "intermediate_size": 59, "num_attention_heads": 3, "num_key_value_heads": 1}
    return tiny.save_model(tmp_path_factory.mktemp("target"), **shape, max_position_embeddings=140)


@pytest.fixture(scope="session")
def draft(tmp_path_factory, target):
    return tiny.variant(target, tmp_path_factory.mktemp("draft") / "model", tiny.blur)


@pytest.fixture
def open_engine(device, monkeypatch):
    make_backend = select.make_backend

    def with_graphs(name, place, dtype, claimed, threads, cuda_graphs):
        backend = make_backend(name, place, dtype, claimed, threads, cuda_graphs)
        if name == "triton" and cuda_graphs:
            return type(backend)(place, backend.dtype, CudaGraphs(place))
        return backend

    if device == "cpu":
        monkeypatch.setattr(select, "make_backend", with_graphs)
    return lambda model, **options: tiny.core(model, backend="triton", device=device, **options)
