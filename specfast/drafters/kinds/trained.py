"""What the drafters share that were trained on the target's hidden states, in any of their layouts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.formats import BFLOAT16, WeightFormat
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import model_tensors
from specfast.checkpoint.tensors import StoredTensor, check_tensors
from specfast.drafters.base import Speculator
from specfast.drafters.registry import DrafterSpec
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.loader.packing import bytes_read, packing
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader, placeholder, shapes_read_by
from specfast.models.weights import Layer, ModelWeights
from specfast.runtime.target import Target
from specfast.settings import is_integer

# These keys change the maths, unless they have these values.
NEUTRAL = {
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "final_logit_softcapping": 0,
    "input_embedding_scale": 1,
    "is_neox_style": True,
    "logit_scale": 1,
    "output_multiplier": 1,
    "quantization_config": {},
}


def flattened(
    config: Fields,
    neutral: Mapping[str, Any] = NEUTRAL,
    sections: Sequence[str] = ("transformer_layer_config", "dflash_config"),
) -> Fields:
    """Returns the config with the keys of its sections at the top level, unless one changes the maths."""
    flat = config
    for section in sections:
        flat = Fields(flat.values | config.section(section), config.model)
    for key, plain in neutral.items():
        if flat.get(key, plain) != plain:
            raise config.refuse(f"{key} = {flat.get(key)!r} in its config is not supported")
    return flat


def check_sizes(config: Fields, sizes: Mapping[str, int]) -> None:
    """Refuses a drafter whose config has another value than the target's for one of these keys."""
    for key, size in sizes.items():
        if config.size(key, size) != size:
            raise config.refuse(
                f"it was made for another target: its {key} is {config.size(key)}, not {size}"
            )


def check_target(config: Fields, target: ModelConfig, width_key: str = "hidden_size") -> None:
    sizes = {
        width_key: target.hidden,
        "num_target_layers": len(target.layers),
        "vocab_size": target.vocabulary,
    }
    check_sizes(config, sizes)
    if target.embedding_width or target.scaled_residual:
        raise config.refuse("it cannot share the embedding of a target that projects or scales its own")


def hidden_state_ids(
    config: Fields, key: str, default: list[int], target: ModelConfig, shift: int
) -> list[int]:
    """Returns the hidden states that a key lists, numbered as `Decoder.forward` does after adding `shift`."""
    ids = config.get(key, default)
    last = len(target.layers) - shift
    if not isinstance(ids, list) or not ids or not all(is_integer(i) and -shift <= i <= last for i in ids):
        raise config.refuse(f"{key} must list layers from {-shift} to {last}, not {ids!r}")
    return [number + shift for number in ids]


@dataclass(frozen=True)
class TrainedConfig:
    decoder: ModelConfig  # Its vocabulary is that of the drafter's head, which may be a part of the target's.
    target: ModelConfig
    aux_layers: list[int]  # It reads these hidden states of the target, numbered as `Decoder.forward` does.

    @property
    def reduced(self) -> bool:
        return self.decoder.vocabulary != self.target.vocabulary


@dataclass(frozen=True)
class TrainedWeights(Generic[M, N]):
    layers: list[Layer[N]]
    norm: N | None
    embedding: M | None  # Without this or the head, the drafter uses the target's.
    head: M | None
    fc: list[M]  # This projects several hidden states to one, with a slice for each of them.


Config = TypeVar("Config", bound=TrainedConfig)
Spec = TypeVar("Spec", bound="TrainedSpec[Any]")


@dataclass(frozen=True)
class TrainedSpec(ModelSpec, Generic[Config]):
    """A kind fills in `read`, and may add fields for its own keys of the config."""

    config: Config
    drafter: Callable[[Any, Any, Target], Speculator]  # It takes this spec and the packed weights.
    # Only training needs these.
    unused: ClassVar[tuple[str, ...]] = ("t2d", "verifier_lm_head.", "verifier_norm.")

    @classmethod
    def of(cls: type[Spec], name: str, config: Config, format: WeightFormat, **fields: Any) -> Spec:
        """Returns the drafter with placeholders for its tensors."""
        empty = cls(name, Shard(config.decoder), {}, format, config, **fields)
        shapes = shapes_read_by(empty.read)
        return replace(empty, tensors={name: placeholder(shape) for name, shape in shapes.items()})

    @classmethod
    def open(cls, files: ModelFiles, loader: Loader, config: Config, **fields: Any) -> DrafterSpec:
        estimate = cls.of(files.name, config, loader.draft_format or BFLOAT16, **fields)
        spec = loader.open_beside(files, estimate, loader.draft_format)
        return DrafterSpec(spec.load, spec.weight_bytes(loader.backend), spec.bytes_per_token(loader.backend))

    def read(self, reader: WeightReader) -> Any:
        """Returns the `TrainedWeights` to pack. A checkpoint must have the tensors that this asks for."""
        raise NotImplementedError

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns those of the checkpoint's tensors that have to be accounted for, under our names."""
        return tensors

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        found = {
            name: tensor
            for name, tensor in self.select(model_tensors(files)).items()
            if not name.endswith(self.config.decoder.names.buffers) and not name.startswith(self.unused)
        }
        offsets = found.pop("d2t", None)
        check_tensors(files.name, found, shapes_read_by(replace(self, tensors=found).read))
        if not self.config.reduced:
            return found
        size = self.config.decoder.vocabulary
        whole = self.config.target.vocabulary
        if offsets is None or offsets.shape != (size,):
            raise ModelError(f"{files.name} lacks a tensor d2t that maps its {size} tokens to the target's")
        ids = torch.arange(size) + offsets[:]
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < size:
            raise ModelError(
                f"{files.name}: d2t does not map each of its tokens to another of the target's {whole}"
            )
        return found | {"d2t": offsets}

    @cached_property
    def stored(self) -> Any:
        return self.read(self.reader)

    def load(self, target: Target) -> Speculator:
        with packing(self.name, self.stored, target.backend) as packer:
            return self.drafter(self, packer.all(self.stored), target)

    def norm(self, reader: WeightReader, name: str, width: int = 0) -> StoredNorm:
        """Returns a norm of the same kind as the final one, and by default of its width."""
        assert self.config.decoder.final_norm
        return self.config.decoder.final_norm.weights(reader, name, width or self.config.decoder.hidden)

    def fc(self, reader: WeightReader, states: int, name: str = "fc") -> list[StoredMatrix]:
        """Returns the slice of a projection for each of that many states of the target's width."""
        width = self.config.target.hidden
        joined = reader.tensor(f"{name}.weight", self.config.decoder.hidden, states * width)
        return [reader.matrix(joined.cut(1, slice(at, at + width))) for at in range(0, states * width, width)]

    def columns(self, device: torch.device) -> Tensor | None:
        """Returns what the op `gather_logits` needs to map a reduced vocabulary to the target's."""
        if not self.config.reduced:
            return None
        ids = torch.arange(self.config.decoder.vocabulary, dtype=torch.int32)
        columns = torch.full((self.config.target.vocabulary,), -1, dtype=torch.int32)
        columns[ids + self.tensors["d2t"][:]] = ids
        return columns.to(device)


class TrainedDrafter(Speculator):
    """A small decoder that reads the target's hidden states. Its passes have the rows of `inputs`."""

    samples = True

    def __init__(
        self,
        spec: TrainedSpec[Any],
        weights: TrainedWeights[Weight, Norm],
        target: Target,
        inputs: ForwardBatch,
        context: int,
    ) -> None:
        self.config = spec.config
        self.weights = weights
        self.target = target
        self.extends_target_pages = bool(spec.config.aux_layers)
        self.ops = target.backend
        self.batch = target.batch  # A block drafter's own `inputs` are another batch.
        embedding = weights.embedding or target.decoder.weights.embedding
        head = weights.head or target.decoder.weights.head
        assert head
        head_bytes = self.ops.weight_bytes(head.channels, head.columns, head.format)
        self.bytes_per_pass = bytes_read(spec.stored.layers, self.ops) + head_bytes
        scaling = target.decoder.weights.embedding_norm if self.config.decoder.embedding_scale != 1 else None
        model = ModelWeights(weights.layers, weights.norm, embedding, head, embedding_norm=scaling)
        self.decoder = Decoder(self.config.decoder, model, self.ops, inputs, context)
        self.buffer = self.decoder.work.buffer
        self.columns = spec.columns(self.ops.device)

    def fuse(self, states: Sequence[Tensor], norm: Norm | None, total: Tensor) -> None:
        """Projects states of the rows in the target's batch by `fc`, and writes the norm of the sum."""
        term = self.buffer("term", total.shape[1])[: len(total)]
        count = self.batch.count
        for index, (state, weight) in enumerate(zip(states, self.weights.fc, strict=True)):
            self.ops.linear(state, weight, term if index else total, count)
            is_last = index == len(states) - 1
            self.ops.add_norm(total, term if index else None, norm if is_last else None, total, count)

    def propose(self, logits: Tensor, batch: ForwardBatch) -> None:
        """Ends a pass whose logits may be those of a reduced vocabulary."""
        if self.columns is not None:
            reduced = logits
            logits = self.target.decoder.logits[: len(reduced)]
            self.ops.gather_logits(reduced, None, None, self.columns, batch, logits)
        self.target.propose(logits, batch)
