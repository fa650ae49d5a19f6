"""What the compiler makes of each kernel that an engine launches, for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.kernels import sass

pytestmark = pytest.mark.slow

CHIPS = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}  # and their tensor cores
TILES = "4:16:32:64:256:512"  # The other buckets launch the same kernels.
MODELS = [f"llama-3.1-8b:bfloat16:{format}:{TILES}" for format in ("bfloat16", "int8", "int4")]
DRAFTERS = "qwen3-8b:bfloat16:bfloat16:16:256"
OF_DRAFTERS = {"_move_hidden", "_convolve", "_gather_logits", "_rescore"}
MATMULS = {"_linear", "_linear_add_norm", "_linear_rope_store"}
KERNELS = {
    *MATMULS,
    *("_embed", "_add_norm", "_rope_store", "_attend"),
    *(
        "_propose",
        "_grow",
        "_lay_out",
        "_scatter",
        "_adjust",
        "_sift",
        "_draw",
        "_walk",
        "_commit",
        "_logprobs",
    ),
}


def compiled(cases):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # It changes no instruction, and compiles sooner.
    command = [sys.executable, "-m", "tests.kernels.compile", *cases]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [k for k in kernels if k["shared"] > k["most_shared"] or k["tensor_memory"] > 512] == []
    assert [kernel for kernel in kernels if kernel["hazards"]] == []
    assert [kernel for kernel in matmuls(kernels) if kernel["serialized"]] == []
    return kernels


def matmuls(kernels):
    return [kernel for kernel in kernels if "MATMUL" in kernel["constants"]]


@pytest.mark.parametrize("chip", CHIPS)
def test_8b_models_fit_spill_nothing_and_use_the_tensor_cores(chip):
    kernels, instructions = (
        compiled(f"{chip}:{model}" for model in [*MODELS, *[DRAFTERS] * (chip == 90)]),
        defaultdict(set),
    )
    assert {kernel["name"] for kernel in kernels} == KERNELS | (OF_DRAFTERS if chip == 90 else set())
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    for kernel in kernels:
        instructions[kernel["name"]].add(tuple(kernel["instructions"]))
        assert kernel["prefetches"] or kernel["name"] not in (*MATMULS, "_attend")
    # A first start compiles each of these, and the head's.
    assert sum(kernel["constants"]["MATMUL"]["layout"]["bits"] == 4 for kernel in matmuls(kernels)) <= 14
    assert {tuple(kernel["instructions"]) for kernel in matmuls(kernels)} == {(CHIPS[chip],)}
    # One kind of instruction for all row counts, or a row's sums could differ between them.
    assert instructions["_linear"] == instructions["_attend"] == {(CHIPS[chip],)}
    assert [kernel["name"] for kernel in kernels].count("_attend") == 2  # for few rows and for many


@pytest.mark.parametrize("chip", [89, 90])
def test_layer_norms_gelu_and_4_bit_checkpoints(chip):
    assert [k for k in compiled([f"{chip}:opt:bfloat16:table4:512"]) if k["spilled"]] == []


def test_the_norm_across_heads_spills_nothing():
    norms = [
        kernel for kernel in compiled(["90:olmo2:bfloat16:bfloat16:16"]) if kernel["name"] == "_norm_columns"
    ]
    assert norms and not any(kernel["spilled"] for kernel in norms)


def test_other_shapes_and_types_fit_the_chips_with_the_least_shared_memory():
    cases = ["89:head-256:bfloat16:bfloat16:16:512", "89:head-64:float32:float32:512"]
    cases.append("75:head-64:float16:float16:64:512")
    assert {kernel["case"] for kernel in compiled(cases)} == set(cases)


@pytest.mark.oldest
@pytest.mark.parametrize("format", ["int4", "int8", "table4"])
def test_no_wgmma_has_its_weights_overwritten_on_hopper(format):
    """`compiled` scans for that. Triton 3.6 has been seen to do it, for some shapes of the loop."""
    kernels = compiled([f"90:llama-3.1-8b:bfloat16:{format}:{TILES}"])
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert {k["constants"]["MATMUL"]["rows"] for k in matmuls(kernels) if k["register_operands"]} >= {
        16,
        32,
        64,
    }


@pytest.mark.oldest
def test_under_dependent_launch_a_matmul_fetches_weights_before_it_waits():
    kernels = matmuls(compiled(["90:llama-3.1-8b:bfloat16:bfloat16:4+"]))
    assert {kernel["name"] for kernel in kernels if kernel["fetches_ahead"]} == MATMULS


def test_the_scan_finds_a_write_ahead_of_the_wait():
    loop = ["HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x{}"]
    loop += ["LDS.64 R2, [R4]", "@P0 LOP3.LUT R7, R2, 0xf, RZ, 0xc0, !PT", "STS [R9], R4", "@P1 BRA 0x0"]
    listing = "\n".join(f"    /*{16 * index:04x}*/    {text} ;" for index, text in enumerate(loop))
    assert sass.hazards(sass.instructions(listing.format(0))) == []
    assert sass.hazards(sass.instructions(listing.format(1))) == ["LOP3.LUT R7, R2, 0xf, RZ, 0xc0, !PT"]


@pytest.mark.parametrize(("chip", "formats"), [(80, "gptq fp8 nvfp4"), (100, "q4_k q8_0 fp8")])
def test_imported_formats_spill_nothing_and_use_the_tensor_cores(chip, formats):
    kernels = compiled(f"{chip}:llama-3.1-8b:bfloat16:{format}:256" for format in formats.split())
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert all(kernel["instructions"] for kernel in matmuls(kernels))


def test_the_instructions_of_imported_formats_on_hopper():
    """They are held against int4's, for a block of 64 channels by 128 columns and up to 16 rows."""
    limits = {"int4": 1, "gptq": 1.15, "q8_0": 1.15, "fp8": 1.15, "nvfp4": 1.15, "q4_k": 1.2}
    cases = [f"90:llama-3.1-8b:bfloat16:{format}:16:256" for format in limits]
    limits["awq"] = 1.15  # With scales in bfloat16, it is unpacked by int4's own code.
    kernels = compiled([*cases, "90:llama-3.1-8b:bfloat16:awq:16"])
    assert "_reorder" in {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    loops = {}
    for kernel in matmuls(kernels):
        if kernel["name"] == "_linear_rope_store" and kernel["constants"]["MATMUL"]["rows"] == 16:
            loops[kernel["case"].split(":")[3]] = kernel["inner_loop"]
    assert 0 < loops["int4"] <= 330
    assert {name: loops[name] for name, limit in limits.items() if loops[name] > limit * loops["int4"]} == {}


@pytest.mark.parametrize(
    ("case", "own"),
    [
        ("gemma-4-e4b:bfloat16:int8", {"_norm_columns", "_multiply"}),
        ("gemma-4-26b-a4b:bfloat16:bfloat16", {"_routed_linear", "_as_roots", "_move_hidden"}),
        ("gpt-oss-20b:bfloat16:mxfp4", {"_routed_linear"}),
    ],
)
def test_gemma_4_and_gpt_oss_spill_nothing(case, own):
    kernels = compiled([f"90:{case}:4:512"])
    assert own | MATMULS < {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


@pytest.mark.parametrize("chip", [80, 90, 100])
def test_experts_and_recurrent_layers_spill_nothing(chip):
    kernels = compiled(f"{chip}:{shape}:bfloat16:int8:16:512" for shape in ("qwen3.5", "qwen3-moe"))
    assert {"_route", "_list_routes", "_routed_linear", "_combine", "_multiply", "_move_hidden"} < {
        kernel["name"] for kernel in kernels
    }
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    recurrent = [kernel["name"] for kernel in kernels if kernel["name"].startswith("recur")]
    # One each, for the target and as a draft model, so all routes add alike.
    assert recurrent == ["recur_inputs", "recur_scan", "recur_norm"]
