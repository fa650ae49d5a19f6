"""What can be known without a GPU about the first hour on one."""

import ctypes
import gc
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from typer.testing import CliRunner

from specfast import CapacityError
from specfast.engine.scheduler import Scheduler
from specfast.loader.loader import Loader
from tests.benchmarks.test_benchmarks import FOLDER, run

META = torch.device("meta")
# A machine with only PyTorch, Triton, transformers and pytest lacks these.
ABSENT = [
    *("specfast._native", "accelerate", "bitsandbytes", "datasets", "fastapi", "gguf", "jsonschema"),
    *("llguidance", "matplotlib", "openai", "prometheus_client", "prompt_toolkit", "pydantic"),
    *("pydantic_core", "referencing", "sentencepiece", "starlette", "uvicorn", "xxhash"),
]


@pytest.mark.slow
def test_the_gpu_check_in_the_interpreter(tmp_path):
    """The stages that it leaves out differ from these only in an argument."""
    stages = ["tests", "dflash", "scale", "int8", "transformers", "cpu", "tune-bfloat16", "tune-passes"]
    arguments = (
        "--tiny",
        "--minutes=30",
        f"--out={tmp_path / 'check.json'}",
        *(f"--only={each}" for each in stages),
    )
    expected = ["GB/s", "PyTorch", "projection", "speed-up", "batch 3", "threads", "LinearTile", "DEPENDENT"]
    run("gpu_check.py", *arguments, expected=expected)
    saved = json.loads((tmp_path / "check.json").read_text())
    assert saved["format_version"] == 1 and [each["status"] for each in saved["stages"]] == ["passed"] * 8
    assert re.fullmatch(r"\d+\.\d+", saved["versions"]["ptxas"])
    assert all(each["tables"] for each in saved["stages"][1:])


def test_the_gpu_check_saves_each_stage_and_goes_on_after_a_failure(benchmarks, tmp_path, monkeypatch):
    script, out, saved = benchmarks("gpu_check"), tmp_path / "check.json", []
    programs, start = (
        iter(["raise SystemExit('broken')", "import time; time.sleep(99)", "input()"]),
        script._started,
    )

    @contextmanager
    def instead(command):
        def save_and_finish(seconds):
            saved.append(len(json.loads(out.read_text())["stages"]))
            return finish(0.2 if "sleep" in program else seconds)

        with start(["-c", program := next(programs)]) as finish:
            yield save_and_finish

    monkeypatch.setattr(script, "_started", instead)
    done = CliRunner().invoke(
        script.app, ["--tiny", f"--out={out}", "--only=tests", "--only=int4", "--only=int8"]
    )
    stages = json.loads(out.read_text())["stages"]
    assert [each["status"] for each in stages] == ["failed", "out of time", "passed"] and saved == [0, 1, 2]
    assert "broken" in stages[0]["output"] and "did not pass" in str(done.exception)


@pytest.mark.parametrize(
    ("compiler", "status", "reason"),
    [("no-such-compiler", "skipped", "no C++ compiler"), ("false", "failed", "failed to build")],
)
def test_without_the_extension_the_cpu_stage_says_why_it_is_skipped(
    benchmarks, tmp_path, monkeypatch, compiler, status, reason
):
    script, out = benchmarks("gpu_check"), tmp_path / "check.json"
    monkeypatch.setattr(script.native, "is_built", lambda: False)
    monkeypatch.setenv("CXX", compiler)
    done = CliRunner().invoke(script.app, ["--tiny", f"--out={out}", "--only=cpu"])
    building, stage = json.loads(out.read_text())["stages"]
    assert (building["status"], stage["status"]) == (status, "skipped") and reason in stage["output"]
    assert (done.exit_code == 0) == (status == "skipped")


def test_a_plain_checkout_is_built_with_pytorchs_headers_and_the_packages_options(
    benchmarks, tmp_path, monkeypatch
):
    native, sources = benchmarks("gpu.native"), tmp_path / "csrc"
    (sources / "isa").mkdir(parents=True)
    (sources / "isa/own.cpp").write_text("int half() { return 21; }")
    (sources / "own.cpp").write_text(
        "#if __has_include(<pybind11/pybind11.h>) && __has_include(<Python.h>)\n"
        'int half(); extern "C" [[gnu::visibility("default")]] int whole() { return 2 * half(); }\n'
        "#endif\n"
    )
    monkeypatch.setitem(sys.modules, "pybind11", None)
    native.build(sources, tmp_path, seconds=600)
    (extension,) = tmp_path.glob("_native*")
    assert ctypes.CDLL(str(extension)).whole() == 42
    assert f"extra_compile_args={json.dumps(native.OPTIONS)}" in (FOLDER.parent / "setup.py").read_text()


def test_the_cpu_stage_goes_from_one_thread_to_all_cores(benchmarks):
    counts = benchmarks("gpu.stages").thread_counts
    assert [counts(cores) for cores in (1, 2, 12, 16)] == [[1], [1, 2], [1, 2, 4, 8, 12], [1, 2, 4, 8, 16]]


def test_the_gpu_check_names_tests_that_exist(benchmarks):
    for file, *names in benchmarks("gpu_check")._TESTS:
        source = (FOLDER.parent / "tests" / file).read_text()
        assert all(f"def {name}(" in source for name in names), file


def test_the_gpu_check_reports_a_failed_compilation_and_keeps_within_memory(
    benchmarks, tmp_path, monkeypatch
):
    script = benchmarks("gpu_check")
    running, most_at_once = set(), []

    @contextmanager
    def instead(command):
        running.add(threading.current_thread())
        time.sleep(0.01)
        most_at_once.append(len(running))
        running.remove(threading.current_thread())
        yield lambda _: ("failed", "out of memory") if "--stage=int4" in command else ("passed", "")

    monkeypatch.setattr(script, "_started", instead)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (20 << 30, 24 << 30))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    check = script._Check(tmp_path / "check.json", tiny=False, folder=tmp_path)
    check.test_and_compile([], ["bfloat16", "int4", "int8", "dflash"], seconds=60)
    assert [(stage["name"], stage["output"]) for stage in check.stages] == [
        ("compiling int4", "out of memory")
    ]
    assert max(most_at_once) <= 2


@pytest.mark.slow
def test_the_gpu_tests_are_collected_from_a_plain_checkout(benchmarks):
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT}));"
        "sys.exit(pytest.main(['--collect-only', '-q', '-m', 'gpu']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=FOLDER.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    for test in ("kernels/test_invariance.py", "kernels/test_engine.py", "backends/test_imported.py"):
        assert test in done.stdout
    for file, *names in benchmarks("gpu_check")._TESTS:  # Pytest would fail if one had no case for a GPU.
        assert all(f"{file}::{name}" in done.stdout for name in names or [""]), file


@pytest.fixture
def launches(monkeypatch):
    """Makes `meta` stand in for a GPU. A launch only checks its tensors' device, and downloads are zeros."""
    if torch.cuda.is_available():
        pytest.skip("with a GPU, gpu_check.py runs these stages")
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    launched = []

    def launch(kernel, *arguments, **_):
        devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
        assert devices == {META}, f"{kernel.__name__} got a tensor on the host"
        launched.append(kernel.__name__)

    def download(_, *tensors):
        return lambda: [torch.zeros_like(tensor, device="cpu").numpy() for tensor in tensors]

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
    monkeypatch.setattr("specfast.backends.triton.staging.StagedQueue.download", download)
    monkeypatch.setattr("specfast.backends.select.pick_device", lambda *_: META)
    monkeypatch.setattr("specfast.utils.machine.free_memory", lambda _: 78 << 30)
    monkeypatch.setattr("specfast.kernels.weights._SLAB", 1 << 40)  # There is nothing to read.
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "equal", lambda *_: True)
    monkeypatch.setattr(torch.Tensor, "__int__", lambda tensor: 1 if tensor.is_meta else int(tensor.item()))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones_like(tensor, device="cpu"))
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: tensor.is_meta or bool(tensor.item()))
    return launched


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage",
    [
        *("bfloat16", "int4", "dflash", "scale", "cold-start", "draft-model", "recurrence", "experts"),
        *("tune-int4", "tune-passes", "tune-fusion"),
    ],
)
def test_a_stage_runs_at_full_width_on_a_device_that_is_not_the_host(benchmarks, launches, stage):
    stages, tuning = benchmarks("gpu.stages"), benchmarks("gpu.tuning")
    tables = list((stages.STAGES | tuning.STAGES)[stage](stages.SHALLOW._replace(device="meta")))
    assert tables and all(len(table) > 1 for table in tables)
    assert any("linear" in name for name in launches)


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["batch", "large_batch"])
def test_the_timed_batch_is_never_preempted(benchmarks, launches, monkeypatch, batch):
    stages = benchmarks("gpu.stages")
    sizes = stages.FULL._replace(shape="tiny", device="meta", layers=1, batch=getattr(stages.FULL, batch))
    monkeypatch.setattr(Scheduler, "_preempt_latest", lambda _: pytest.fail("a request was preempted"))
    with stages.open_engine(sizes, "bfloat16") as engine:
        assert stages._batch_speed(engine, sizes) > 0


def meta_bytes():
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta)
    return sum({each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "drafter"), [("llama-3.1-8b", "dflash"), ("llama-3.1-70b", "llama-3.2-1b"), ("wide", "dflash")]
)
def test_the_largest_cache_that_is_accepted_leaves_room_for_graphs(
    benchmarks, launches, monkeypatch, shape, drafter
):
    """The shape "wide" has the layers of Gemma 4 31B, whose activations and scratch outgrow the headroom."""
    random_model = benchmarks("random_model")
    monkeypatch.setitem(random_model._SHAPES, "wide", (262144, 5376, 21504, 60, 32, 16, 262144, True))
    wide = {"model_type": "gemma4", "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0}
    monkeypatch.setitem(random_model._OTHER_FAMILIES, "wide", wide | {"attention_k_eq_v": True})
    free = 30 << 30
    monkeypatch.setattr("specfast.utils.machine.free_memory", lambda _: free)
    free_memory = Loader._free_memory

    def on_a_gpu(loader):
        loader._on_gpu = True
        return free_memory(loader)

    monkeypatch.setattr(Loader, "_free_memory", on_a_gpu)
    options = {"random_weights": shape, "backend": "triton", "max_context": 131072}
    with pytest.raises(CapacityError) as refusal:
        random_model.open_engine(options | {"cache_tokens": 10**9}, drafter, layers=6)
    tokens = int(re.search(r"enough for (\d+) tokens", str(refusal.value))[1])
    gc.collect()
    before = meta_bytes()
    with random_model.open_engine(options | {"cache_tokens": tokens}, drafter, layers=6) as engine:
        engine.loop.warm_up()
        assert 400 << 20 < free - (meta_bytes() - before) < 4 << 30


@pytest.mark.parametrize(
    ("gains", "limit"), [({1: -0.01, 2: 0.05, 4: 0.02, 8: -0.03}, 4), ({1: -0.01, 2: -0.02}, 0), ({}, 0)]
)
def test_the_limit_of_fusion_is_not_set_by_one_noisy_bucket(benchmarks, gains, limit):
    assert benchmarks("gpu.tuning").most_fused_rows(gains) == limit
