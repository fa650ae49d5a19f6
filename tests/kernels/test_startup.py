"""An engine on a GPU compiles all its kernels as it starts, side by side, and none in a request."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.drafters import oracle, test_cross_tokenizer, test_gemma4_assistant, test_trained
from tests.drafters.test_acceptance_head import save_head

pytestmark = pytest.mark.slow


def without_a_gpu(*command, **variables):
    """Runs a program with Triton's compiler in place of its interpreter. Returns its lines of JSON."""
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *command], cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def check(start):
    assert start["in requests"] == start["in turn"] == start["in vain"] == []
    assert start["side by side"] > 15 and start["captures in requests"] == 0
    assert start["doubled"] == []  # A batch's two counts differ in alignment, which a kernel must ignore.
    assert set(start["launchers"]) == {1}
    assert not start["imported dynamo"]  # Arithmetic on the meta device does that, and it takes a second.


@pytest.mark.oldest
def test_every_kernel_of_a_workload_was_compiled_at_the_start(tmp_path, target):
    # As in any real model, each row that an acceptance head reads starts at a multiple of 16 bytes.
    draft = tiny.save_model(tmp_path / "draft", hidden_size=48)
    small = oracle.save_target(tmp_path / "small")
    hybrid, _ = tiny.save_with_mtp(tmp_path / "hybrid", **tiny.RECURRENT["qwen3.5-moe"])
    gemma, assistant = test_gemma4_assistant.save_pair(tmp_path / "gemma", "E")
    cases = [
        {"model": target, "draft": draft, "head": save_head(tmp_path / "head", hidden=48)[0]},
        {"model": target, "draft": test_cross_tokenizer.renumbered(target, tmp_path / "twin")},
        {"model": target, "own_drafter": True, "quantize": "int4"},
        {"model": hybrid},
        {"model": gemma, "draft": assistant},
    ]
    for kind in ("EAGLE-3", "DSpark", "DFlash2"):
        cases.append({"model": small, "draft": test_trained.save(kind, tmp_path / kind, small)[0]})
    starts = without_a_gpu("-m", "tests.kernels.fake_gpu", json.dumps(cases, default=str))
    assert len(starts) == len(cases)
    for start in starts:
        check(start)


def test_every_rank_compiles_at_the_start(tmp_path):
    case = {"model": str(tiny.save_model(tmp_path)), "draft": "lookup", "tensor_parallel": 2}
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    first, second = without_a_gpu(*torchrun, "-m", "tests.kernels.fake_gpu", json.dumps([case]))
    check(first)
    check(second)


@pytest.mark.oldest
def test_kernels_really_compile_side_by_side_and_a_failed_start_leaves_triton_usable(tmp_path):
    without_a_gpu("-m", "tests.kernels.side_by_side", TRITON_CACHE_DIR=str(tmp_path))
    assert len(list(tmp_path.glob("*/_add_norm.cubin"))) == 3
