"""Compiles, for GPUs that are not here, every kernel that an engine launches.

    python -m tests.kernels.compile 90:llama-3.1-8b:bfloat16:int8 ...

takes chips, shapes, dtypes, weight formats and perhaps buckets, and prints JSON for each kernel. The real
launchers and Triton's own specialisation run, on tensors without storage. Only the driver is a
stand-in, and nothing is loaded or run.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfast.backends.state import Sampler, Step
from specfast.backends.triton import TritonBackend
from specfast.cache import PagePool
from specfast.drafters.block import BlockModel
from specfast.drafters.model import DraftModel
from specfast.kernels import weights as layout
from specfast.models.config import Config, Layout
from specfast.models.decoder import Decoder
from specfast.models.dflash import BlockConfig, ContextWeights
from specfast.models.packing import Matrix, StoredNorm
from specfast.models.rope import Rope
from specfast.models.shard import Shard
from specfast.models.weights import Reader, placeholders, tensor_shapes
from specfast.target import Target

META = torch.device("meta")
BUCKETS = TritonBackend.buckets
layout._SLAB = 1 << 40  # there is nothing to read
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # of a block
LLAMA_3_1_8B = Config(
    **{"vocabulary": 128256, "hidden": 4096, "intermediate": 14336, "context": 131072, "eps": 1e-5},
    **{"heads": 32, "kv_heads": 8, "head_dim": 128, "rope": Rope(torch.ones(64)), "dtype": "bfloat16"},
    layers=2,  # more launch nothing new
)
SHAPES = {
    "llama-3.1-8b": LLAMA_3_1_8B,
    "qwen3-8b": replace(
        LLAMA_3_1_8B, vocabulary=151936, intermediate=12288, context=40960, eps=1e-6, head_norm=True
    ),
    "head-64": replace(LLAMA_3_1_8B, head_dim=64, rope=Rope(torch.ones(32)), windows={0: 2048, 1: 2048}),
    "opt": replace(
        LLAMA_3_1_8B,
        layout=Layout(positions="p", up=("up",)),
        context=2048,
        activation="gelu",
        norm="layer",
        mlp_bias=True,
        projected=512,
    ),
    "head-256": replace(LLAMA_3_1_8B, head_dim=256, rope=Rope(torch.ones(128))),
}


def driver_for(chip):
    return SimpleNamespace(
        get_current_device=lambda: chip,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[chip]}),
    )


class Absent:
    """A source of any format."""

    table = torch.empty(16, device=META)

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, rows):
        return torch.empty(self.shape, device=META)[rows]

    def codes(self, rows):
        return self[rows][:, ::2].to(torch.uint8), self[rows][:, ::64].contiguous()


def models(config, dtype, format):
    """A target and its drafter, as the loader builds them. One of Qwen3's layout gets a DFlash drafter."""
    backend = TritonBackend(META, dtype, None)

    def load(stored):
        if isinstance(stored, StoredNorm):
            return stored.load(backend)
        bias = torch.stack([part[:] for part in stored.bias]) if stored.bias else None
        return backend.pack([Absent(*part.shape) for part in stored.parts], stored.format, bias)

    def packed(owner):
        return replace(
            owner, **{k: load(v) for k, v in vars(owner).items() if isinstance(v, Matrix | StoredNorm)}
        )

    reader = Reader(placeholders(tensor_shapes(config), config), Shard(config), format)
    weights = packed(reader.weights(config.vocabulary))
    weights = replace(weights, layers=[packed(layer) for layer in weights.layers])
    decoder = Decoder(config, weights, backend, Step(backend.buckets[-1], 1, META), config.context)
    pool, sampler = (
        PagePool(config, backend, config.context, config.context),
        Sampler(config.vocabulary, 1, META),
    )
    target = Target(decoder, pool, sampler)
    if not config.head_norm:
        return target, DraftModel(decoder, pool, sampler)
    widths = config.hidden, 2 * config.kv_heads * config.head_dim
    feature, entry = (backend.pack([Absent(width, config.hidden)], format) for width in widths)
    context = ContextWeights([feature] * 2, weights.norm, [entry] * 2)
    return target, BlockModel(BlockConfig(config, 16, 0, [1, 2], [False, True]), weights, context, target)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": figures["REG"],
        "spilled": figures["STACK"] + figures["LOCAL"],
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "instructions": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", ptx))),
        "prefetches": "cp.async" in ptx,
    }


def main(cases):
    found, run = set(), triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **constants):
        kernel = run(function, *arguments, grid=grid, warmup=True, **constants)
        if kernel.hash not in found:
            found.add(kernel.hash)
            given = {"case": case, "most_shared": SHARED_MEMORY[int(chip)], "constants": constants}
            print(json.dumps(given | describe(kernel)))

    triton.JITFunction.run = compile_only
    for case in cases:
        chip, shape, dtype, format, *only = case.split(":")
        TritonBackend.buckets = [*map(int, only)] or BUCKETS
        triton.runtime.driver.set_active(driver_for(int(chip)))
        target, draft = models(SHAPES[shape], getattr(torch, dtype), format)
        target.warm_up()
        draft.warm_up()


if __name__ == "__main__":
    main(sys.argv[1:])
