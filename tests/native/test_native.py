"""ops.cpp under the sanitizers, and on instruction sets that this processor may lack."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import INSTRUCTION_SETS

HERE = Path(__file__).parent
SETS = HERE.parents[1] / "csrc/isa"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"),
        reason="the tools are those of Linux on x86-64",
    ),
]


def run(*command):
    assert shutil.which(command[0]), f"{command[0]} is missing: .ci/run names the packages to install"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.split()


@pytest.fixture
def check(tmp_path):
    def build_and_run(sets, *flags, compiler="g++", through=()):
        sets, program = [*sets, "portable"], tmp_path / "ops"
        sources = HERE / "ops.cpp", *(SETS / f"{name}.cpp" for name in sets)
        run(
            compiler,
            "-std=c++17",
            "-ffp-contract=off",
            "-pthread",
            "-Wno-psabi",
            *flags,
            *sources,
            "-o",
            program,
        )
        assert run(*through, program) == sets

    return build_and_run


# Without address randomisation, which on newer kernels collides with the sanitizers' own memory.
FIXED = "setarch", "--addr-no-randomize"


def test_address_and_undefined_behaviour_sanitizers(check):
    sets = [name for name in INSTRUCTION_SETS if name in ("avx512", "avx2")]
    check(sets, "-fsanitize=address,undefined", "-fno-sanitize-recover=all", through=FIXED)


def test_thread_sanitizer(check):
    check([], "-fsanitize=thread", through=FIXED)


@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_neon_in_qemu(check, level):
    qemu = "qemu-aarch64", "-cpu", "neoverse-n1"
    check(["neon"], level, "-static", compiler="aarch64-linux-gnu-g++", through=qemu)


def test_avx512_with_vnni_on_simde(check):
    check(["avx512vnni", "avx512"], "-DSPECFAST_EMULATED", f"-I{HERE / 'emulated'}")


def test_the_sets_follow_the_processor_and_its_maker():
    words = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {
        "zen4": {*avx512, "avx512_vnni", "avx512_bf16", "AuthenticAMD"},
        "avx512vnni": {*avx512, "avx512_vnni"},
        "avx512": avx512,
        "avxvnni": {"avx2", "fma", "f16c", "avx_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "portable": set(),
    }
    assert [name for name, needed in needs.items() if needed <= words] == INSTRUCTION_SETS


@pytest.mark.parametrize(("chip", "sets"), [("Nehalem", ["portable"]), ("Haswell", ["avx2", "portable"])])
def test_the_extension_runs_on_older_processors(chip, sets, monkeypatch):
    from specfast import _native

    monkeypatch.setenv("OPENBLAS_CORETYPE", chip)  # NumPy's BLAS must not be set for the real processor.
    folder = Path(_native.__file__).parent
    assert run("qemu-x86_64", "-cpu", chip, sys.executable, HERE / "without_torch.py", folder) == sets
