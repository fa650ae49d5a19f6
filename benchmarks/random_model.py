"""Models of well-known shapes with random weights, which need no download and next to no disk."""

import json
import random
import re
import tempfile
from itertools import product
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer
from torch import Tensor

from specfast.backends import select
from specfast.checkpoint.fields import Fields
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.models.config import ModelConfig
from specfast.models.families import FAMILIES
from specfast.models.layers.moe import MoeConfig
from specfast.models.shapes import tensor_shapes
from specfast.models.weights import HEAD
from specfast.settings import choice

_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "tie_word_embeddings"),
)
_SHAPES = {
    "llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8, 131072, False),
    "llama-3.1-70b": (128256, 8192, 28672, 80, 64, 8, 131072, False),
    "llama-3.1-405b": (128256, 16384, 53248, 126, 128, 8, 131072, False),
    "llama-3.2-1b": (128256, 2048, 8192, 16, 32, 8, 131072, True),
    "qwen3.5-4b": (248320, 2560, 9216, 32, 16, 4, 262144, True),
    "qwen3-30b-a3b": (151936, 2048, 6144, 48, 32, 4, 40960, False),
    "gemma-4-e4b": (262144, 2560, 10240, 42, 8, 2, 131072, True),
    "gemma-4-26b-a4b": (262144, 2816, 2112, 30, 16, 8, 262144, True),
    "gpt-oss-20b": (201088, 2880, 2880, 24, 64, 8, 131072, False),
    **dict.fromkeys(("tiny", "tiny-hybrid"), (512, 128, 256, 2, 4, 2, 8192, False)),
}
_OTHER_FAMILIES: dict[str, dict[str, Any]] = {
    "tiny-hybrid": {
        **{
            "model_type": "qwen3_5_moe",
            "head_dim": 32,
            "full_attention_interval": 2,
            "num_experts": 2,
            "num_experts_per_tok": 1,
        },
        **{f"linear_{key}": 16 for key in ("key_head_dim", "value_head_dim")},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    },
    "qwen3.5-4b": {
        **{"model_type": "qwen3_5", "linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gemma-4-e4b": {"model_type": "gemma4", "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "gemma-4-26b-a4b": {
        "model_type": "gemma4",
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
_LONGEST = 32768 + 64  # the default context: the longest that is timed, and a tree behind it
_ROW_STEP = 3  # A row of a matrix starts this many numbers of the noise after the row before.

Shape = Annotated[
    str | None,
    typer.Option(metavar="SHAPE", help=f"In place of a model, random weights: {', '.join(_SHAPES)}."),
]


def config_of(shape: str) -> dict[str, Any]:
    choice("--random-weights", shape, tuple(_SHAPES))
    sizes = dict(zip(_KEYS, _SHAPES[shape], strict=True))
    return {"model_type": "llama", "dtype": "bfloat16", **sizes, **_OTHER_FAMILIES.get(shape, {})}


def _dflash_config(target: dict[str, Any]) -> dict[str, Any]:
    """Has the shape of the published drafters: five of the target's layers, and a block of 16."""
    layers = target["num_hidden_layers"]
    head_dim = target["hidden_size"] // target["num_attention_heads"]
    drafter_keys = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 16,
        "head_dim": head_dim,
    }
    section = {"mask_token_id": 0, "target_layer_ids": sorted({index * layers // 5 for index in range(5)})}
    return (
        target
        | drafter_keys
        | {"num_target_layers": layers, "num_hidden_layers": min(layers, 5), "dflash_config": section}
    )


def _save(folder: Path, config: dict[str, Any]) -> str:
    """Writes a checkpoint of a few megabytes, whose matrices are all overlapping views of the same noise."""
    model = FAMILIES[config["model_type"]].describe(Fields(config, folder.name))
    shapes = dict(tensor_shapes(model))
    if model.tied:
        del shapes[HEAD]
    if section := config.get("dflash_config"):
        shapes["fc.weight"] = model.hidden, len(section["target_layer_ids"]) * model.hidden
        shapes["hidden_norm.weight"] = (model.hidden,)
    longest = max(map(max, shapes.values()))
    starts = random.Random(folder.name).sample(range(longest + len(shapes)), len(shapes))
    noise = (0.02 * torch.randn((_ROW_STEP + 3) * longest + len(shapes))).bfloat16()
    tensors = {
        name: torch.ones(shape, dtype=noise.dtype)
        if len(shape) == 1
        else noise.as_strided(shape, (_ROW_STEP, *[1] * (len(shape) - 1)), start)
        for (name, shape), start in zip(shapes.items(), starts, strict=True)
    }
    if config.get("quantization_config"):
        tensors = _with_mxfp4_experts(tensors, model)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin")
    return str(folder)


def _with_mxfp4_experts(tensors: dict[str, Tensor], model: ModelConfig) -> dict[str, Tensor]:
    """Replaces the experts' matrices by stacks of random codes, as gpt-oss has them."""
    moe = model.of_kind(MoeConfig)[0]
    noise = torch.randint(256, (1 << 16,), dtype=torch.uint8)
    scales = torch.full((1,), 127 - 7, dtype=torch.uint8)  # The weights get the size of the others.
    kept = {name: each for name, each in tensors.items() if not re.search(r"experts\..*\.weight", name)}
    shapes = {"gate_up": (2 * moe.width, model.hidden), "down": (model.hidden, moe.width)}
    for layer, (part, (channels, columns)) in product(range(len(model.layers)), shapes.items()):
        name = f"layers.{layer}.mlp.experts.{part}_proj"
        groups = moe.experts, channels, columns // 32
        kept[f"{name}_blocks"] = noise.as_strided((*groups, 16), (101, _ROW_STEP, 16, 1), layer)
        kept[f"{name}_scales"] = scales.expand(groups)
    return kept


def with_layers(config: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """Returns a config of so many layers. The share of them that read another's cache stays."""
    if not layers:
        return config
    shared = config.get("num_kv_shared_layers", 0) * layers // config["num_hidden_layers"]
    # The first layer of full attention is the sixth, and must have a cache of its own.
    return config | {"num_hidden_layers": layers, "num_kv_shared_layers": max(min(shared, layers - 6), 0)}


def open_engine(options: dict[str, Any], drafter: str | None = None, layers: int | None = None) -> EngineCore:
    """Opens an engine on random weights, which it loads as it would any checkpoint's.

    `drafter` is a shape or "dflash". With `layers`, both models have only so many.
    """
    configs = {"model": with_layers(config_of(options["random_weights"]), layers)}
    if drafter:
        configs["draft"] = (
            _dflash_config(configs["model"])
            if drafter == "dflash"
            else with_layers(config_of(drafter), layers)
        )
    context = options.get("max_context") or min(configs["model"]["max_position_embeddings"], _LONGEST)
    sizes = {"max_context": context, "cache_tokens": options.get("cache_tokens") or context}
    device = select.pick_device(options.get("device", "auto"), options.get("backend", "auto"))
    load = torch.load

    def load_on_device(path: Path, *_: Any, **__: Any) -> Any:
        """With the noise on a GPU, the gigabytes of its views are not copied there from the host."""
        return load(path, device, weights_only=True)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(torch, "load", load_on_device),
        patch.dict("os.environ", SPECFAST_CACHE_GB="0"),  # They would evict real packed weights.
    ):
        folders = {name: _save(Path(folder, name), config) for name, config in configs.items()}
        return flags.open_engine({**options, **sizes, "draft": "none", **folders, "prefix_cache": False})
