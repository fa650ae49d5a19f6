"""What the engine decides from a device's properties, with stand-ins for the queries."""

import gc
import os
import random
import subprocess
import sys
from unittest.mock import Mock, create_autospec

import pytest
import torch

from specfast import CapacityError, Engine, SettingError, SpecfastError
from specfast.backends import select
from specfast.backends.reference.backend import ReferenceBackend
from specfast.backends.triton.cuda_graphs import CudaGraphs
from specfast.checkpoint.files import ModelFiles
from specfast.loader.loader import Loader
from specfast.models.families import read_config
from specfast.runtime.kv_pool import bytes_per_token, pool_bytes
from specfast.settings import EngineArgs
from specfast.utils import machine
from tests import tiny

CUDA = torch.device("cuda", 0)


@pytest.fixture
def driver(monkeypatch):
    """Lets a back end be made for a GPU that is not there."""
    triton, driver = pytest.importorskip("triton"), Mock()
    # This imports the kernels. It comes first, or they would stay uninterpreted for all later tests.
    monkeypatch.setattr("specfast.backends.triton.backend.CudaQueue", Mock())
    monkeypatch.setattr(triton.runtime, "driver", Mock(active=driver))
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    return driver


def test_a_missing_c_compiler_is_named(driver):
    driver.get_current_target.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.raises(SpecfastError, match=r"Failed to find C compiler.*Python\.h.*python3-dev"):
        select.make_backend("auto", CUDA, torch.float16, "float16", 1, False)


@pytest.mark.parametrize(
    ("capability", "version"), [((10, 3), "3.8.0"), ((10, 3), "3.9.0"), ((10, 0), "3.6.0")]
)
def test_a_b300_with_a_triton_that_miscompiles_gets_a_warning(
    driver, monkeypatch, caplog, capability, version
):
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    select.make_backend("auto", CUDA, None, "bfloat16", 1, False)
    assert ("miscompile" in caplog.text) == (version == "3.8.0")


def test_the_cuda_queue_keeps_to_pytorchs_signatures_and_to_one_stream(monkeypatch):
    pytest.importorskip("triton")
    from specfast.backends.triton.staging import CudaQueue

    for name in ("Event", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    event, stream, scatter = torch.cuda.Event.return_value, torch.cuda.current_stream.return_value, Mock()
    queue, tensor = CudaQueue(torch.device("cpu"), lambda _: scatter), torch.arange(5)
    queue.upload(tensor, [7]), queue.upload(tensor, [8], start=3), queue.flush(), queue.flush()
    wait = queue.download(tensor, tensor.float())
    assert (scatter.call_count, event.synchronize.call_count) == (1, 1)  # It waited for the buffer.
    assert [each.tolist() for each in wait()] == [[0, 1, 2, 3, 4]] * 2 and event.synchronize.call_count == 2
    event.elapsed_time.return_value = 250
    assert queue.seconds(queue.mark(), queue.mark()) == 0.25
    queue.current()
    assert {call.args for call in (*event.record.call_args_list, torch.cuda.stream.call_args)} == {(stream,)}


def test_uploads_arrive_in_their_order_whatever_their_size(device, monkeypatch):
    from specfast.backends.triton.backend import TritonBackend

    monkeypatch.setattr("specfast.backends.triton.staging._BYTES", 4096)
    queue, rng = TritonBackend(torch.device(device), torch.float16, None).queue, random.Random(0)
    tensors = [
        torch.zeros(3, 700, dtype=dtype, device=device) for dtype in (torch.int32, torch.int64, torch.float32)
    ]
    expected = [[0] * 2100 for _ in tensors]
    for _ in range(40):
        index, length = rng.randrange(3), rng.choice([0, 1, 7, 1500])
        start, values = rng.randrange(2100 - length), rng.choices(range(-99, 99), k=length)
        queue.upload(tensors[index], values, start)
        expected[index][start : start + length] = values
    queue.flush()
    assert [tensor.flatten().tolist() for tensor in tensors] == expected


def test_a_dead_device_closes_the_engine_and_fails_the_health_check(target, monkeypatch):
    pytest.importorskip("fastapi")
    from fastapi.testclient import TestClient

    from specfast.server.access import Access
    from specfast.server.app import make_app
    from specfast.server.service import Service

    def illegal(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    engine = tiny.core(target, device="cpu")
    client, other = (
        TestClient(make_app(Service(engine, "tiny", {}, 1), Access()), "http://localhost"),
        engine.stream("b", ignore_eos=True),
    )
    assert next(other) and client.get("/health").status_code == 200
    monkeypatch.setattr("specfast.runtime.model_runner.ModelRunner.replay", illegal)
    monkeypatch.setattr("specfast.backends.queue.Queue.check", illegal)
    for use in (lambda: engine.generate("a"), lambda: list(other), lambda: engine.score("ab")):
        with pytest.raises(SpecfastError, match=r"device has failed.*illegal memory access"):
            use()
    health = client.get("/health")
    assert health.status_code == 503 and "device has failed" in health.text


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
def test_a_gpu_gets_triton_in_a_type_that_it_has(
    driver, monkeypatch, caplog, capability, asked, stored, expected
):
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
        return Loader(args, files, config, backend).size_cache()[:2]

    return planned


def test_a_gpus_pool_leaves_half_for_a_second_engine(plan, caplog):
    assert plan(10_000_000) == (100_000, 800_000)
    assert plan(600_000) == (100_000, pytest.approx(300_000, rel=0.02))
    assert not caplog.text
    assert plan(120_000) == pytest.approx((60_000, 60_000), rel=0.02)
    assert "max_context can claim the rest" in caplog.text


def test_recurrent_states_leave_the_context_its_half_of_the_rest(tmp_path, monkeypatch):
    model = tiny.save_model(tmp_path, **tiny.RECURRENT["qwen3.5"], max_position_embeddings=100_000)
    files, backend = ModelFiles(model), ReferenceBackend(CUDA, torch.float16)
    monkeypatch.setattr(machine, "free_memory", lambda _: 1 << 32)
    loader = Loader(EngineArgs(files.name, max_batch=256), files, read_config(files), backend)
    states, with_text = (pool_bytes(loader.config, backend, pages, 256, True, 256) for pages in (0, 500))
    with_text += 500 * 16 * 4 * 20  # the RoPE table
    assert states > with_text / 2
    loader._free = loader.target.weight_bytes(backend) + loader.target.buffer_bytes(backend) + with_text
    assert loader.size_cache().context == pytest.approx(4000, rel=0.05)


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
    seen = []
    graphs.record(lambda: seen.extend([gc.isenabled(), machine.CAPTURING.locked()]))()
    assert seen == [False, True] and gc.isenabled()
    assert [call[0] for call in graph.method_calls] == [*["capture_begin", "capture_end"] * 2, "replay"]
    pools = {call.kwargs["pool"] for call in graph.capture_begin.call_args_list}
    assert pools == {torch.cuda.graph_pool_handle.return_value}
    assert torch.cuda.graph_pool_handle.call_count == 1
