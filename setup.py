"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "specfast._native",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            cxx_std=17,
            # Left to fuse multiplies and adds by itself, the compiler could round differently in
            # the kernels for different row counts. -fwrapv is one of Python's own flags, and slow.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-wrapv", "-pthread", "-Wno-psabi"],
            extra_link_args=["-pthread"],
        )
    ]
)
