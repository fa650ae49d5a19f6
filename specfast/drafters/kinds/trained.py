"""What the drafters share that were trained on the target's hidden states, in any of their layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.formats import BFLOAT16, WeightFormat
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, check_tensors, read_tensors
from specfast.drafters.base import Speculator
from specfast.drafters.registry import DrafterSpec
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.loader.packing import packing, weight_bytes
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.config import ModelConfig
from specfast.models.layers.base import Shapes
from specfast.models.shapes import placeholders
from specfast.models.stored import StoredMatrix, StoredNorm, WeightReader
from specfast.models.weights import LayerWeights, read_layers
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


def flattened(config: Fields, neutral: Mapping[str, Any] = NEUTRAL) -> Fields:
    """Returns the config with the keys of its sections at the top level, unless one changes the maths."""
    sections = map(config.section, ("transformer_layer_config", "dflash_config"))
    flat = Fields(
        {key: value for section in (config.values, *sections) for key, value in section.items()}, config.model
    )
    for key, plain in neutral.items():
        if flat.get(key, plain) != plain:
            raise config.refuse(f"{key} = {flat.get(key)!r} in its config is not supported")
    return flat


def check_target(config: Fields, target: ModelConfig, width_key: str = "hidden_size") -> None:
    sizes = {
        width_key: target.hidden,
        "num_target_layers": len(target.layers),
        "vocab_size": target.vocabulary,
    }
    for key, size in sizes.items():
        if config.size(key, size) != size:
            raise config.refuse(
                f"it was made for another target: its {key} is {config.size(key)}, not {size}"
            )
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


Config = TypeVar("Config", bound=TrainedConfig)
Spec = TypeVar("Spec", bound="TrainedSpec[Any]")


@dataclass(frozen=True)
class TrainedSpec(ModelSpec, Generic[Config]):
    """A kind fills in `shapes`, `stored` and `build`."""

    config: Config
    # Only training needs these.
    unused: ClassVar[tuple[str, ...]] = ("t2d", "verifier_lm_head.", "verifier_norm.")

    @classmethod
    def of(cls: type[Spec], name: str, config: Config, format: WeightFormat) -> Spec:
        empty = cls(name, Shard(config.decoder), {}, format, config)
        return replace(empty, tensors=placeholders(empty.shapes(), replace(config.decoder, tied=False)))

    @classmethod
    def open(cls, files: ModelFiles, loader: Loader, config: Config) -> DrafterSpec:
        spec = loader.open_beside(
            files, cls.of(files.name, config, loader.draft_format or BFLOAT16), loader.draft_format
        )
        sizes = spec.weight_bytes(loader.backend), spec.bytes_per_token(loader.backend)
        return DrafterSpec(lambda target: spec.load(target, loader.prefix_cache), *sizes)

    def shapes(self) -> Shapes:
        raise NotImplementedError

    def stored(self) -> object:
        """Returns a dataclass of the matrices and norms to pack."""
        raise NotImplementedError

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> Speculator:
        raise NotImplementedError

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns those of the checkpoint's tensors that have to be accounted for, under our names."""
        return tensors

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        buffers = self.config.decoder.names.buffers
        found = {
            name: tensor
            for name, tensor in self.select(read_tensors(files)).items()
            if not name.endswith(buffers) and not name.startswith(self.unused)
        }
        offsets = found.pop("d2t", None)
        check_tensors(files.name, found, replace(self, tensors=found).shapes())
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

    def weight_bytes(self, backend: Backend) -> int:
        return weight_bytes(self.stored(), backend)

    def load(self, target: Target, prefix_cache: bool) -> Speculator:
        with packing(self.name, stored := self.stored(), target.decoder.backend) as packer:
            return self.build(packer.all(stored), target, prefix_cache)

    @property
    def reader(self) -> WeightReader:
        return WeightReader(self.tensors, self.format)

    def layers(self) -> list[LayerWeights[StoredNorm]]:
        return read_layers(self.config.decoder, self.reader)[0]

    def norm(self, name: str, width: int = 0) -> StoredNorm:
        """Returns a norm of the same kind as the final one, and by default of its width."""
        decoder = self.config.decoder
        assert decoder.final_norm
        return decoder.final_norm.weights(self.reader, name, width or decoder.hidden)

    def matrix(self, name: str) -> StoredMatrix:
        return StoredMatrix([StackedTensor(self.tensors[name])], self.format)

    def features(self) -> list[StoredMatrix]:
        """Returns the slice of the projection `fc` for each auxiliary hidden state."""
        joined = self.tensors["fc.weight"]
        width = self.config.target.hidden
        slices = (joined.cut(1, slice(at, at + width)) for at in range(0, joined.shape[1], width))
        return [StoredMatrix([StackedTensor(part)], self.format) for part in slices]

    def head_bytes(self, backend: Backend) -> int:
        return backend.weight_bytes(self.config.decoder.vocabulary, self.config.decoder.hidden, self.format)

    def columns(self, device: torch.device) -> Tensor | None:
        """Returns what the op `gather_logits` needs to map a reduced vocabulary to the target's."""
        if not self.config.reduced:
            return None
        ids = torch.arange(self.config.decoder.vocabulary, dtype=torch.int32)
        columns = torch.full((self.config.target.vocabulary,), -1, dtype=torch.int32)
        columns[ids + self.tensors["d2t"][:]] = ids
        return columns.to(device)


def activations(target: Target, width: int) -> Tensor:
    """Returns a buffer with room for the rows of any pass."""
    backend = target.decoder.backend
    return torch.empty(target.decoder.batch.max_rows, width, dtype=backend.dtype, device=backend.device)


def propose(target: Target, logits: Tensor, columns: Tensor | None, batch: ForwardBatch) -> None:
    """Ends a pass whose logits may be those of a reduced vocabulary, with the `columns` of its spec."""
    if columns is not None:
        reduced = logits
        logits = target.decoder.logits[: len(reduced)]
        target.decoder.backend.gather_logits(reduced, None, None, columns, batch, logits)
    target.propose(logits, batch)


def fuse(
    ops: Backend,
    states: Sequence[Tensor],
    weights: Sequence[Weight],
    norm: Norm | None,
    buffers: Sequence[Tensor],
    count: Tensor,
) -> Tensor:
    """Returns the normed sum of the hidden states' projections, in the first of the two buffers."""
    total, term = (buffer[: len(states[0])] for buffer in buffers)
    for index, (state, weight) in enumerate(zip(states, weights, strict=True)):
        ops.linear(state, weight, term if index else total, count)
        ops.add_norm(total, term if index else None, norm if index == len(states) - 1 else None, total, count)
    return total
