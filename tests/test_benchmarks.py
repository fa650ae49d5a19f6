"""The benchmarks run. Their figures are not tested."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (
            "throughput.py",
            ["--max-samples=2", "--seed=3", "--temperature=0.5", "--quantize=int8"],
            ["speed-up", "time to first token", "bandwidth", "tokens gained per round", "on 2 of 2 prompts"],
        ),
        ("kernels.py", ["--rows=4", "--repeats=1"], ["4 rows", "attend", "whole pass"]),
        ("quality.py", [__file__, "--window=50"], ["int4", "over float32 1.0000"]),
    ],
)
def test_on_a_tiny_model(tmp_path, target, script, arguments, expected):
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    done = subprocess.run(
        [sys.executable, FOLDER / script, "--model", model, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [text for text in expected if text not in done.stdout] == []
