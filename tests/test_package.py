"""The package installs from its sdist, with and without a compiler, and works outside the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def installed(folder, compiler):
    """Returns a function that runs a command beside a fresh install, where no compiler is on the path."""
    site = folder / "site"

    def run(*command, status=0, **env):
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    run(sys.executable, "-m", "build", "--outdir", "dist", Path(__file__).parents[1], CXX=str(compiler))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *folder.glob("dist/*.whl"))
    # -S keeps the editable install out, which would lend its own kernels.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    return lambda *args, **more: run(sys.executable, "-S", *args, **more, PYTHONPATH=paths, PATH="")


def test_sdist_to_wheel_to_command(tmp_path, target):
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nexec c++ "$@" -O0\n')  # in a third of the time
    compiler.chmod(0o755)
    python = installed(tmp_path, compiler)
    where = "from specfast import _native, kernels; print(_native.__file__, *kernels.__path__, sep='\\n')"
    native, kernels, *_ = python("-c", where).stdout.splitlines()
    assert Path(native).parent == Path(kernels).parent == tmp_path / "site" / "specfast"
    assert (tmp_path / "site" / "specfast" / "drafters" / "catalog.json").is_file()
    assert "tokens/s" in python("site/bin/specfast", "generate", target, "hi").stderr


def test_without_a_compiler_the_other_back_ends_run(tmp_path, target):
    python = installed(tmp_path, tmp_path / "no-such-compiler")
    command = "site/bin/specfast", "generate", target, "hi", "--max-new-tokens", "2"
    assert "need a C++17 compiler" in python(*command, "--backend", "cpu", status=1).stderr
    assert "tokens/s" in python(*command, "--backend", "triton").stderr
