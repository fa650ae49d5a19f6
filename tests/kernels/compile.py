"""Compiles, for GPUs that are not here, every kernel that an engine launches.

    python -m tests.kernels.compile 90:llama-3.1-8b:bfloat16:int8 ...

takes chips, shapes, dtypes, weight formats and perhaps buckets, and prints JSON for each kernel. A `+` at
the end turns dependent launch on. The real launchers and Triton's own specialisation run, on tensors without
storage. Only the driver is a stand-in, and nothing is loaded or run.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, is_dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.random_model import config_of, with_layers
from specfast.backends import formats
from specfast.backends.state import ForwardBatch
from specfast.backends.triton.compiler import DryBackend
from specfast.checkpoint.fields import Fields
from specfast.drafters.drafting import Drafting
from specfast.drafters.kinds import gemma4_assistant
from specfast.drafters.kinds.dflash import DFlash, DFlashSpec
from specfast.drafters.kinds.dflash2 import DFlash2, DFlash2Spec
from specfast.drafters.kinds.dflash_config import DFlashConfig
from specfast.drafters.kinds.draft_model import DraftModel
from specfast.drafters.kinds.dspark import DSpark, DSparkSpec
from specfast.drafters.kinds.eagle3 import Eagle, Eagle3Spec
from specfast.drafters.kinds.trained import TrainedConfig
from specfast.kernels import common, tiles
from specfast.loader.packing import convert
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.decoder import Decoder
from specfast.models.families import FAMILIES, experts, gpt2, llama, olmo, qwen3_5
from specfast.models.layers.moe import MoeConfig
from specfast.runtime.kv_pool import KVPool, pages_for
from specfast.runtime.target import Target
from tests.backends.test_imported import FORMATS as IMPORTED
from tests.kernels import sass

META = torch.device("meta")
BUCKETS = DryBackend.buckets
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # of a block
LLAMA_3_1_8B = {
    **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "rms_norm_eps": 1e-5},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "num_hidden_layers": 2,  # More layers launch nothing new.
}
QWEN3 = {
    "vocab_size": 151936,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
}
QWEN3_5 = {
    **{
        "hidden_size": 2560,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "full_attention_interval": 2,
    },
    **{
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
OPT = {
    "ffn_dim": 14336,
    "word_embed_proj_dim": 512,
    "activation_function": "gelu_new",
    "max_position_embeddings": 2048,
}
SHAPES = {
    name: family(Fields(LLAMA_3_1_8B | changes, name))
    for name, family, changes in [
        ("qwen3.5", qwen3_5.qwen3_5, QWEN3_5),
        (
            "qwen3-moe",
            experts.qwen3_moe,
            {**QWEN3, "hidden_size": 2048, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
        ),
        ("llama-3.1-8b", llama.llama, {}),
        ("qwen3-8b", llama.qwen3, QWEN3),
        ("head-64", llama.mistral, {"head_dim": 64, "sliding_window": 2048}),
        ("head-256", llama.llama, {"head_dim": 256}),
        ("olmo2", olmo.olmo2, {}),
        ("opt", gpt2.opt, OPT),
    ]
}
ASSISTANT = {  # These are its differences from its target, Gemma 4 26B-A4B.
    **{"hidden_size": 1024, "intermediate_size": 8192, "enable_moe_block": False},
    "final_logit_softcapping": None,
    **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}
# These have as few layers as leave one of each kind.
for name, layers in {"gemma-4-e4b": 12, "gemma-4-26b-a4b": 6, "gpt-oss-20b": 2}.items():
    published = with_layers(config_of(name), layers)
    SHAPES[name] = FAMILIES[published["model_type"]].describe(Fields(published, name))


def driver_for(chip):
    return SimpleNamespace(
        get_current_device=lambda: chip,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[chip]}),
    )


class Absent:
    """Stands in for a source of any format, and has no storage."""

    def __init__(self, format, *shape):
        self.shape = shape
        self.factors = torch.empty(shape[0])
        self.table = torch.empty(16, device=META) if format.scheme == "table" else None
        self.order = (
            torch.empty(shape[1], dtype=torch.int32, device=META) if format == IMPORTED["gptq"] else None
        )


def assistant_of(config, format):
    stored = {"backbone_hidden_size": config.hidden, "text_config": config_of("gemma-4-26b-a4b") | ASSISTANT}
    files = SimpleNamespace(name="assistant", json=lambda _: stored)
    config = replace(config, model_type="gemma4")
    loader = SimpleNamespace(config=config, target=SimpleNamespace(shard=Shard(config)))
    kind = gemma4_assistant.AssistantSpec
    with patch.object(kind, "open", lambda _, __, found, **fields: kind.of("", found, format, **fields)):
        return gemma4_assistant.open_assistant(files, loader)


def models(config, dtype, format):
    """Builds a target and its drafters as the loader does. Qwen3 gets every kind but Gemma 4's assistant."""
    backend = DryBackend(dtype)

    def pack(stored):
        bias = torch.stack([part[:] for part in stored.bias]) if stored.bias else None
        return backend.pack(
            [Absent(stored.format, *part.shape) for part in stored.parts], stored.format, bias
        )

    def packed(stored):
        return convert(stored, pack, lambda norm: norm.load(backend))

    weights = packed(ModelSpec.estimate("", Shard(config), format).weights(config.vocabulary))
    decoder = Decoder(config, weights, backend, ForwardBatch(backend.buckets[-1], 1, META), config.context)
    target = Target(decoder, KVPool(config, backend, pages_for(config.context), config.context))
    if config is SHAPES["gemma-4-26b-a4b"]:
        spec = assistant_of(config, format)
        return target, [spec.drafter(spec, packed(spec.stored), target)]
    if config.of_kind(MoeConfig) or config.per_layer:
        return target, []
    if config.is_recurrent or not config.layers[0].mixer.qk_norm:
        return target, [DraftModel(decoder, target.pool, target)]
    reduced, mixer = replace(config, vocabulary=32000), config.layers[0].mixer
    block = DFlashConfig(config.with_mixers([replace(mixer, causal=False), mixer]), config, [1, 2], 16, 0)
    specs = [
        DFlashSpec.of("", block, format, drafter=DFlash),
        DFlash2Spec.of("", block, format, drafter=DFlash2, taps=2, groups=256, rank=256, top_k=16),
        DSparkSpec.of("", replace(block, from_anchor=True), format, drafter=DSpark, rank=256),
        Eagle3Spec.of(
            "",
            TrainedConfig(replace(reduced, layers=config.layers[:1]), config, [0, 1, 2]),
            format,
            drafter=Eagle,
        ),
    ]
    with patch.object(
        Eagle3Spec, "columns", return_value=torch.empty(config.vocabulary, dtype=torch.int32, device=META)
    ):
        drafters = [spec.drafter(spec, packed(spec.stored), target) for spec in specs]
    ids = torch.empty(config.vocabulary, dtype=torch.int32, device=META)
    return target, [*drafters, DraftModel(decoder, target.pool, target, ids)]


def describe(kernel):
    env = {**os.environ, "NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, listing = (
            subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, env=env
            )
            if wanted
            else ""
            for option, wanted in (("-res-usage", True), ("-sass", "wgmma" in kernel.asm["ptx"]))
        )
    code = sass.instructions(listing)
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": figures["REG"],
        "spilled": figures["STACK"] + figures["LOCAL"],
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "instructions": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", ptx))),
        "hazards": sass.hazards(code),
        "register_operands": any(re.match(r"HGMMA\S* R\d+, R", text) for _, text in code),
        "inner_loop": sass.inner_loop(code),
        "serialized": sass.serialized(code),
        "fetches_ahead": 0 <= ptx.find("prefetch.global.L2") < ptx.find("griddepcontrol.wait"),
        "prefetches": "cp.async.cg" in ptx,  # 16 bytes at a time, which needs a known alignment
    }


def as_json(constant):
    return asdict(constant) if is_dataclass(constant) else str(constant)


def main(cases):
    found, run = set(), triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **constants):
        kernel = run(function, *arguments, grid=grid, warmup=True, **constants)
        if kernel.hash not in found:
            found.add(kernel.hash)
            given = {
                "case": case,
                "most_shared": SHARED_MEMORY[int(chip)],
                "constants": constants,
                "grid": grid,
            }
            print(json.dumps(given | describe(kernel), default=as_json))

    triton.JITFunction.run = compile_only
    for case in cases:
        chip, shape, dtype, format, *only = case.removesuffix("+").split(":")
        tiles.DEPENDENT_LAUNCH = case.endswith("+")
        DryBackend.buckets = [*map(int, only)] or BUCKETS
        common.shared_memory.cache_clear(), common.architecture.cache_clear()
        triton.runtime.driver.set_active(driver_for(int(chip)))
        target, drafters = models(
            SHAPES[shape], getattr(torch, dtype), IMPORTED.get(format) or getattr(formats, format.upper())
        )
        target.warm_up()
        for draft in drafters:
            draft.warm_up()
        Drafting(target.decoder.backend, target.trees, target.decoder.batch, target.sampler, None).warm_up()


if __name__ == "__main__":
    main(sys.argv[1:])
