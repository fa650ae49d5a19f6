"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def can_compile() -> bool:
    """Says whether GCC or Clang and Python's headers are there. A GPU needs neither for these kernels."""
    if sys.platform == "win32":
        return False
    compiler, *_ = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    return bool(shutil.which(compiler)) and os.path.exists(f"{sysconfig.get_path('include')}/Python.h")


kernels = Pybind11Extension(
    "specfast._native",
    sorted(glob("csrc/**/*.cpp", recursive=True)),
    depends=sorted(glob("csrc/**/*.h", recursive=True)),
    cxx_std=17,
    # Left to fuse multiplies and adds by itself, the compiler could round differently in
    # the kernels for different row counts. -fwrapv is one of Python's own flags, and slow.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-wrapv", "-pthread", "-Wno-psabi"],
    extra_link_args=["-pthread"],
)

ParallelCompile().install()
setup(ext_modules=[kernels] if can_compile() else [])
