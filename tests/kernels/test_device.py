"""What the engine decides from a device's properties, with stand-ins for the queries."""

import os
import subprocess
import sys
from unittest.mock import create_autospec

import pytest
import torch

from specfast import CapacityError, Engine, SettingError, SpecfastError
from specfast.backends import select
from specfast.backends.cuda_graphs import CudaGraphs
from specfast.backends.reference import ReferenceBackend
from specfast.checkpoint.files import ModelFiles
from specfast.loader.loader import Loader
from specfast.models.families import read_config
from specfast.runtime.kv_pool import bytes_per_token
from specfast.settings import EngineArgs
from specfast.utils import machine
from tests import tiny

CUDA = torch.device("cuda", 0)


def test_without_the_interpreter_a_cpu_is_refused(target):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "specfast", "generate", target, "hi", "--backend=triton", "--device=cpu"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (
        done.returncode == 1 and "needs a CUDA device" in done.stderr and "TRITON_INTERPRET=1" in done.stderr
    )


def test_a_missing_or_old_triton_is_an_error_and_no_fallback(target, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    with pytest.raises(SpecfastError, match=r"Triton 3\.5\.1.*3\.6 or newer"):
        Engine(target, backend="triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SpecfastError, match="need Triton"):
        Engine(target, backend="triton")


@pytest.mark.parametrize(
    ("capability", "asked", "stored", "expected"),
    [
        ((8, 0), None, "bfloat16", torch.bfloat16),
        ((9, 0), None, "float16", torch.float16),
        ((9, 0), None, "None", torch.bfloat16),
        ((9, 0), torch.float32, "bfloat16", torch.float32),
        ((7, 5), None, "bfloat16", torch.float16),
    ],
)
def test_a_gpu_gets_triton_in_a_type_that_it_has(monkeypatch, caplog, capability, asked, stored, expected):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    backend = select.make_backend("auto", CUDA, asked, stored, 1, False)
    assert (backend.name, backend.dtype) == ("triton", expected)
    assert ("has no bfloat16" in caplog.text) == (capability < (8, 0))


def test_bfloat16_by_name_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(SettingError, match="no bfloat16"):
        select.make_backend("auto", CUDA, torch.bfloat16, "bfloat16", 1, False)


def test_mps_runs_the_reference_and_says_so(caplog):
    assert select.make_backend("auto", torch.device("mps"), None, "float16", 1, True).name == "reference"
    assert "mps: running the reference back end" in caplog.text


@pytest.fixture
def plan(tmp_path, target, monkeypatch):
    """Plans a model with a context of 100,000 on a GPU, and gives the context and the pool in tokens."""
    files = ModelFiles(tiny.variant(target, tmp_path / "long", max_position_embeddings=100_000))
    config, backend = read_config(files), ReferenceBackend(CUDA, torch.float16)

    def planned(room, max_context=None, cache_tokens=None):
        free = (1 << 30) + 4 * 267 * (3 * 64 + 2) + room * (bytes_per_token(config, backend) + 4 * 20)
        monkeypatch.setattr(machine, "free_memory", lambda _: free)
        args = EngineArgs(files.name, max_context=max_context, cache_tokens=cache_tokens, max_batch=1)
        return tuple(Loader(args, files, config, None, backend).size_cache())

    return planned


def test_a_gpus_pool_leaves_half_for_a_second_engine(plan, caplog):
    assert plan(10_000_000) == (100_000, 800_000)
    assert plan(600_000) == (100_000, pytest.approx(300_000, rel=0.02))
    assert not caplog.text
    assert plan(120_000) == pytest.approx((60_000, 60_000), rel=0.02)
    assert "max_context can claim the rest" in caplog.text


def test_a_size_by_name_may_take_all_of_a_gpu(plan):
    assert plan(120_000, max_context=100_000) == (100_000, 100_000)
    assert plan(120_000, cache_tokens=110_000) == (100_000, 110_000)
    with pytest.raises(CapacityError, match="130000 tokens"):
        plan(120_000, cache_tokens=130_000)


def test_graphs_keep_to_pytorchs_signatures_share_a_pool_and_end_a_failed_capture(monkeypatch):
    for name in ("CUDAGraph", "Stream", "stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    graphs, graph = CudaGraphs(CUDA), torch.cuda.CUDAGraph.return_value
    with pytest.raises(ZeroDivisionError):
        graphs.record(lambda: 1 / 0)
    graphs.record(lambda: None)()
    assert [call[0] for call in graph.method_calls] == [*["capture_begin", "capture_end"] * 2, "replay"]
    pools = {call.kwargs["pool"] for call in graph.capture_begin.call_args_list}
    assert pools == {torch.cuda.graph_pool_handle.return_value}
    assert torch.cuda.graph_pool_handle.call_count == 1
