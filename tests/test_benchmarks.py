"""The benchmarks run. Their figures are not tested."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"


def run(script, *arguments, expected):
    done = subprocess.run([sys.executable, FOLDER / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [text for text in expected if text not in done.stdout] == []
    return done.stdout


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (
            "throughput.py",
            ["--max-samples=2", "--seed=3", "--temperature=0.5", "--quantize=int8"],
            ["speed-up", "time to first token", "bandwidth", "tokens gained per round", "on 2 of 2 prompts"],
        ),
        ("kernels.py", ["--rows=4", "--repeats=1"], ["4 rows", "attend", "PyTorch", "whole pass"]),
        ("quality.py", [__file__, "--window=50"], ["int4", "over float32 1.0000"]),
    ],
)
def test_on_a_tiny_model(tmp_path, target, script, arguments, expected):
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    run(script, "--model", model, *arguments, expected=expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--device=cpu"], ["behind 4096"]),
        pytest.param(
            ["--device=cpu", "--backend=triton", "--max-context=192"], ["triton"], marks=pytest.mark.slow
        ),
        pytest.param(["--device=cuda"], ["triton", "no CUDA graphs"], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "interpreter", "gpu"],
)
def test_random_weights(flags, expected):
    brief = ["--random-weights=tiny", "--max-samples=1", "--max-new-tokens=3"]
    out = run("throughput.py", *brief, *flags, expected=["GB/s", "transformers", "64 rows", *expected])
    assert "speed-up" not in out
