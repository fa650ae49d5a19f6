"""Reads and writes an acceptance head, in the layout of SpecDec++ (arXiv 2405.19715).

A head applies x ← x + silu(W x + b) a few times, always with the same W and b, and then maps x to
two logits: of rejection, and of acceptance.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.folder import Folder
from specfast.checkpoint.shards import read_tensors
from specfast.settings import MAX_HEAD_BLOCKS

_VERSION = 1  # This is the published layout, which itself names no version.
_VERSION_KEY = "specfast_format_version"


@dataclass(frozen=True, eq=False)
class Head:
    """Holds an acceptance head's weights, in float32."""

    blocks: int
    block: tuple[Tensor, Tensor] | None  # weight and bias
    output: tuple[Tensor, Tensor]

    @property
    def hidden(self) -> int:
        return self.output[0].shape[1]


def load(place: str | os.PathLike[str]) -> Head:
    files = Folder(place)
    config = Fields(files.json("config.json"), files.name)
    if config.get("model_type"):
        raise config.refuse(f"it is a {config.get('model_type')!r} model, not an acceptance head")
    if config.size(_VERSION_KEY, _VERSION) > _VERSION:
        raise config.refuse(f"its format version is {config.get(_VERSION_KEY)}: it needs a newer specfast")
    hidden = config.size("hidden_size")
    blocks = config.size("num_layers", 0, most=MAX_HEAD_BLOCKS, least=0)
    tensors = {name: t.read(()).to(torch.float32, copy=True) for name, t in read_tensors(files).items()}

    def take(prefix: str, channels: int) -> tuple[Tensor, Tensor]:
        for name, shape in ((prefix + "weight", (channels, hidden)), (prefix + "bias", (channels,))):
            if name not in tensors or tensors[name].shape != shape or not tensors[name].isfinite().all():
                raise config.refuse(f"it needs a tensor {name} of finite numbers and the shape {list(shape)}")
        return tensors.pop(prefix + "weight"), tensors.pop(prefix + "bias")

    block = take("model.0.linear.", hidden) if blocks else None
    for prefix in (f"model.{index}.linear." for index in range(1, blocks)):  # A .bin repeats the block.
        if block and prefix + "weight" in tensors and not all(map(torch.equal, take(prefix, hidden), block)):
            raise config.refuse(f"{prefix}* differs from model.0.linear.*, but a head's blocks are all one")
    head = Head(blocks, block, take(f"model.{blocks}.", 2))
    for name in tensors:
        raise config.refuse(f"it has a tensor that its config.json does not account for: {name}")
    return head


def save(head: Head, folder: Path, about: dict[str, object]) -> None:
    pairs = {f"model.{head.blocks}.": head.output} | ({"model.0.linear.": head.block} if head.block else {})
    tensors = {
        p + kind: t for p, pair in pairs.items() for kind, t in zip(("weight", "bias"), pair, strict=True)
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {
        "hidden_size": head.hidden,
        "num_layers": head.blocks,
        _VERSION_KEY: _VERSION,
        "training": about,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
