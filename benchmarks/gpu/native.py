"""Builds the C++ extension for a plain checkout, where neither pip nor setuptools may be at hand."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from specfast import SpecfastError
from specfast.utils import machine

OPTIONS = ["-O3", "-ffp-contract=off", "-fno-wrapv", "-pthread", "-Wno-psabi"]  # These are setup.py's.
_EXTENSION_OPTIONS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]  # setuptools adds these.


class MissingTools(SpecfastError):
    """This machine cannot build the extension."""


def is_built() -> bool:
    return find_spec("specfast._native") is not None


def _compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise MissingTools(f"there is no C++ compiler (tried {', '.join(names)})")


def _include_folders() -> list[Path]:
    """Returns the folders of Python's headers and of pybind11's, which PyTorch ships too."""
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise MissingTools(f"there is no Python.h in {python}")
    for package in ("pybind11", "torch"):
        spec = find_spec(package)
        if spec and spec.origin:
            folder = Path(spec.origin).with_name("include")
            if (folder / "pybind11/pybind11.h").exists():
                return [python, folder]
    raise MissingTools("neither pybind11 nor PyTorch has pybind11's headers")


def build(sources: Path, folder: Path, seconds: float) -> None:
    """Compiles the files under `sources` side by side, and leaves the extension in `folder`.

    Raises:
        MissingTools: The compiler or a header is not there.
        subprocess.CalledProcessError: The compiler failed. The error has its output.
        subprocess.TimeoutExpired: The build took longer than `seconds`.
    """
    deadline = time.monotonic() + seconds
    compiler = [*_compiler(), *_EXTENSION_OPTIONS, *OPTIONS]
    includes = [f"-I{include}" for include in _include_folders()]

    def run(*arguments: str | Path) -> None:
        subprocess.run(
            [*compiler, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=max(deadline - time.monotonic(), 0),
            check=True,
        )

    def compile_file(source: Path) -> Path:
        compiled = folder / f"{'-'.join(source.relative_to(sources).parts)}.o"
        run(*includes, "-c", source, "-o", compiled)
        return compiled

    with ThreadPoolExecutor(machine.cores()) as pool:
        objects = list(pool.map(compile_file, sorted(sources.rglob("*.cpp"))))
    run("-shared", *objects, "-o", folder / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}")
