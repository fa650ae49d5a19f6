"""A wheel built from the sdist works outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_sdist_to_wheel_to_command(tmp_path, target):
    def run(*command, **env):
        done = subprocess.run(
            command, cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nexec c++ "$@" -O0\n')  # in a third of the time
    compiler.chmod(0o755)
    run(sys.executable, "-m", "build", "--outdir", "dist", Path(__file__).parents[1], CXX=str(compiler))
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("dist/*.whl"))
    where = "from specfast import _native, kernels; print(_native.__file__, *kernels.__path__, sep='\\n')"
    native, kernels, *_ = run(sys.executable, "-c", where, PYTHONPATH=str(site)).stdout.splitlines()
    assert Path(native).parent == Path(kernels).parent == site / "specfast"
    assert "tokens/s" in run(site / "bin" / "specfast", "generate", target, "hi", PYTHONPATH=str(site)).stderr
