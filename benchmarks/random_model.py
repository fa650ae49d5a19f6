"""Models of well-known shapes with random weights, which need no download and no disk."""

import json
import math
import tempfile
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer
from torch import Tensor

from specfast.checkpoint.tensors import StoredTensor
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.models.config import ModelConfig
from specfast.models.shapes import placeholders, tensor_shapes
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
    "tiny": (512, 128, 256, 2, 4, 2, 8192, False),
}
_LONGEST = 32768 + 64  # the default context: the longest that is timed, and a tree behind it

Shape = Annotated[
    str | None,
    typer.Option(metavar="SHAPE", help=f"In place of a model, random weights: {', '.join(_SHAPES)}."),
]


def config_of(shape: str) -> dict[str, Any]:
    choice("--random-weights", shape, tuple(_SHAPES))
    return {"model_type": "llama", "dtype": "bfloat16", **dict(zip(_KEYS, _SHAPES[shape], strict=True))}


def open_engine(options: dict[str, Any]) -> EngineCore:
    """Opens an engine without a drafter, which loads the random weights as it would a checkpoint's."""
    config = config_of(options["random_weights"])
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # a prime, so that rows do not repeat

    def fill(shape: list[int]) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=noise.dtype)
        size, start = math.prod(shape), int(torch.randint(len(noise), ()))
        return noise.repeat(size // len(noise) + 2)[start : start + size].view(shape)

    def tensors(_: object, config: ModelConfig) -> dict[str, StoredTensor]:
        return placeholders(tensor_shapes(config), config, fill)

    context = options.get("max_context") or min(config["max_position_embeddings"], _LONGEST)
    sizes = {"max_context": context, "cache_tokens": options.get("cache_tokens") or context}
    with tempfile.TemporaryDirectory() as folder, patch("specfast.loader.spec.find_tensors", tensors):
        Path(folder, "config.json").write_text(json.dumps(config))
        return flags.open_engine(
            {**options, **sizes, "model": folder, "draft": "none", "prefix_cache": False}
        )
