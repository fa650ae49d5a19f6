"""The work that the recurrence's kernels do: the steps of a tree, and the machine code of the serial loop."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from specfast.backends.base import DeltaRule, Norm
from specfast.backends.state import ForwardBatch, StateCache
from tests.backends.helpers import CPU, random_parents, tree_rows
from tests.backends.test_layers import Layer
from tests.kernels import sass
from tests.kernels.interpreter import interpreting

triton = pytest.importorskip("triton")
from specfast.backends.triton.backend import TritonBackend  # noqa: E402
from specfast.kernels import recur_plan  # noqa: E402

pytestmark = pytest.mark.slow


def test_each_node_of_a_tree_runs_once():
    backend = TritonBackend(CPU, torch.float32, None)
    layer = Layer(backend, keys=4, values=4)
    batch = ForwardBatch(32, 2, CPU)
    batch.write(tree_rows(random_parents(32), 0))
    with interpreting():
        backend.recur(layer.tokens[:32], layer.rule, layer.cache, 0, batch, torch.empty(32, layer.width))
    (links,) = (buffer for key, buffer in backend.scratch.buffers.items() if key[0] == "recurrent links")
    order = [0]
    for _ in range(32):
        order.append(int(links[order[-1], recur_plan.NEXT.value]))
    assert order[-1] == recur_plan.NO_ROW.value and sorted(order[:-1]) == list(range(32))


def compile_qwen3_5():
    """Prints each kernel of a decoding step, a prompt and a commit, as compiled for Hopper."""
    from tests.kernels.compile import META, describe, driver_for

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=META)

    def compile_only(function, *arguments, grid, warmup, **constants):
        kernel = run(function, *arguments, grid=grid, warmup=True, **constants)
        kernels[kernel.hash] = kernel

    kernels, run = {}, triton.JITFunction.run
    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(driver_for(90))
    backend = TritonBackend(META, torch.bfloat16, None)
    rule = DeltaRule(16, 128, empty(4, 8192), empty(2, 32), Norm(empty(128), 1e-6))
    for max_batch, rows, commit in [(1, 1, False), (256, 2048, False), (256, 512, True)]:
        backend.scratch.buffers.clear()
        cache = StateCache(empty(1, 9, 32, 128 * 140), empty(max_batch, 4, dtype=torch.int64))
        x, out = (empty(rows, width, dtype=torch.bfloat16) for width in (12352, 4096))
        backend.recur(x, rule, cache, 0, ForwardBatch(2048, max_batch, META), out, commit)
    described = [describe(kernel) for kernel in kernels.values()]
    (scan,) = (kernel for kernel in kernels.values() if kernel.name == "recur_scan")
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(scan.asm["cubin"])
        file.flush()
        env = {**os.environ, "NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        listing = subprocess.check_output([tools.cuobjdump.path, "-sass", file.name], text=True, env=env)
    scratch = sum(buffer.nbytes for buffer in backend.scratch.buffers.values())
    print(json.dumps({"kernels": described, "scan": listing, "scratch": scratch}))


@pytest.mark.oldest
def test_one_kernel_for_all_routes_and_no_barrier_in_the_serial_loop():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", __name__]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env))
    assert [kernel["name"] for kernel in found["kernels"]] == ["recur_inputs", "recur_scan", "recur_norm"]
    assert not any(kernel["spilled"] for kernel in found["kernels"])
    assert found["scratch"] < 140e6  # This is for 256 requests, whose states in one layer take 590 MB.
    code = sass.instructions(found["scan"])
    loops = [
        [text for at, text in code if target <= at <= address]
        for address, branch in code
        if (target := sass._branch_target(branch)) is not None and target < address
    ]
    step = min((loop for loop in loops if any(text.startswith("FFMA") for text in loop)), key=len)
    assert len(step) < 350
    assert not [text for text in step if text.startswith(("BAR", "WARPSYNC", "LDS", "STS"))]


if __name__ == "__main__":
    compile_qwen3_5()
