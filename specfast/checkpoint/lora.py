"""Merges a PEFT adapter of the kind LoRA, rsLoRA or DoRA into its base's tensors, as they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from specfast.backends.formats import INT8
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.folder import AdapterFiles
from specfast.checkpoint.lora_experts import STACKS, Experts, LowRank, stacked_updates
from specfast.checkpoint.lora_targets import is_saved_whole, is_target, is_target_parameter
from specfast.checkpoint.shards import read_tensors
from specfast.checkpoint.tensors import FORMATS, TEXT_MODEL, Index, StoredTensor, text_model
from specfast.errors import ModelError

# These keys are read, or only concern training. Any other that is set could change the maths.
_KNOWN = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights"),
    *("layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision"),
    *("runtime_config", "target_modules", "target_parameters", "task_type", "use_dora", "use_rslora"),
}
# The other initialisations change the base's weights.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_NAME = re.compile(r"base_model\.model\.(.+?)(\.base_layer)?\.(weight|bias|lora_[a-zA-Z_]+)(?:\.weight)?")
_INNER = ".base_layer"  # Of two adapted parameters of one module, the first has this after the module's name.
_INSTEAD = "merge it with PEFT's merge_and_unload, and load the result"
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class _Merged:
    """Is base + left · right. For DoRA, each row or each column of that is then scaled to its magnitude."""

    base: StoredTensor
    left: StoredTensor
    right: StoredTensor
    scale: float
    magnitude: StoredTensor | None
    by_columns: bool

    def _pieces(self, rows: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yields a few rows at a time. In float64, the order of the sums does not show in float32."""
        right = self.right[:].double() * self.scale
        for first in range(rows.start, rows.stop, _ROWS_AT_ONCE):
            some = slice(first, min(first + _ROWS_AT_ONCE, rows.stop))
            yield some, torch.addmm(self.base[some].double(), self.left[some].double(), right)

    @cached_property
    def _column_norms(self) -> Tensor:
        return (
            torch.stack([each.square().sum(0) for _, each in self._pieces(slice(0, self.base.shape[0]))])
            .sum(0)
            .sqrt()
        )

    def read(self, index: Index) -> Tensor:
        rows, columns = index
        out = torch.empty(rows.stop - rows.start, columns.stop - columns.start, dtype=torch.float32)
        for some, values in self._pieces(rows):
            if self.magnitude and self.by_columns:
                values *= self.magnitude[:] / self._column_norms
            elif self.magnitude:
                values *= (self.magnitude[some] / values.norm(dim=1))[:, None]
            out[some.start - rows.start : some.stop - rows.start] = values[:, columns]
        return out


class Adapter:
    def __init__(self, files: AdapterFiles) -> None:
        """Refuses what cannot be merged, before any weight is downloaded."""
        self.files = files
        self._config = config = Fields(files.json(files.CONFIG), files.name)
        if config.get("peft_type") != "LORA":
            raise config.refuse(
                f"a PEFT adapter of the type {config.get('peft_type')!r} is not supported: {_INSTEAD}"
            )
        unknown = sorted(
            key
            for key, value in config.values.items()
            if value and key not in _KNOWN and not key.startswith("unsloth")
        )
        if config.get("init_lora_weights", True) not in _LEAVE_THE_BASE:
            unknown.append("init_lora_weights")
        if unknown:
            raise config.refuse(
                f"an adapter with {unknown[0]} = {config.get(unknown[0])!r} is not supported: {_INSTEAD}"
            )
        self.base: str = str(config.get("base_model_name_or_path", ""))
        # Unsloth used to sign its adapters with this key.
        self.revision: str | None = None if config.get("revision") == "unsloth" else config.get("revision")

    @cached_property
    def _stored_modules(self) -> dict[str, dict[str, StoredTensor]]:
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in read_tensors(self.files).items():
            if not (found := _NAME.fullmatch(name)) or tensor.dtype not in FORMATS:
                raise self._config.refuse(f"its tensor {name} is not one of a LoRA adapter: {_INSTEAD}")
            module, inner, part = found.groups("")
            modules[module + inner if part.startswith("lora_") else module][part] = tensor
        if not modules:
            raise self._config.refuse("the adapter has no tensors: save it again")
        return modules

    @cached_property
    def _modules(self) -> dict[str, dict[str, StoredTensor]]:
        return text_model(self._stored_modules)

    def vocabulary(self, embedding: str) -> int | None:
        """Returns the rows of the embedding, if the adapter brings its own, as it does for added tokens."""
        embeddings = (
            parts["weight"]
            for name, parts in self._modules.items()
            if name.endswith(embedding) and "weight" in parts
        )
        return next((each.shape[0] for each in embeddings if each.shape), None)

    def _value(self, key: str, patterns: str, module: str) -> float:
        overrides = Fields(self._config.section(patterns), self.files.name)
        try:
            match = next(
                (pattern for pattern in overrides.values if re.fullmatch(rf"(.*\.)?({pattern})", module)),
                None,
            )
        except re.error as error:
            raise overrides.refuse(
                f"its {patterns} has a key that is no regular expression ({error})"
            ) from error
        return overrides.number(match, least=0) if match else self._config.number(key, 8, least=0)

    def merge(
        self,
        tensors: Mapping[str, StoredTensor],
        prefix: str,
        base: str,
        transposed: str,
        experts: Experts,
        ignored: tuple[str, ...],
    ) -> dict[str, StoredTensor]:
        """Returns the tensors with the adapter merged. A tied head that it leaves alone stays as it was.

        Where the adapter's names have `prefix`, the base's have `base`. Whole matrices whose names start
        with `transposed` are stored as [columns, channels]. Modules with the prefixes `ignored` never run.
        """
        merged = dict(tensors)
        updates: dict[str, StoredTensor] = {}
        for module, stored_parts in self._modules.items():
            if f"{module}.".startswith(ignored):
                continue
            name = base + module.removeprefix(prefix) if module.startswith(prefix) else module
            parts = dict(stored_parts)
            for kind in ("weight", "bias"):
                if whole := parts.pop(kind, None):
                    turned = transposed and name.startswith(transposed) and len(whole.shape) == 2
                    # Trainers keep these in float32, which must not widen the whole model.
                    old = merged.get(f"{name}.{kind}", whole)
                    merged[f"{name}.{kind}"] = _like(whole.transpose() if turned else whole, old)
            if not parts or module.endswith(f".experts{_INNER}"):
                continue
            trained = self._trained_prefix(prefix) + module.removeprefix(prefix)
            if module.endswith(".experts"):
                stacks = self._expert_updates(module, trained, experts)
                updates |= {f"{name}.{parameter}": stack for parameter, stack in stacks.items()}
            elif is_target_parameter(self._config, f"{trained}.weight"):  # A router is no linear layer.
                updates[f"{name}.weight"] = self._update(f"{trained}.weight", parts, {1})[0].tensor()
            else:
                merged[f"{name}.weight"] = self._merged(module, parts, merged.get(f"{name}.weight"))
        for name, update in experts.renamed(updates).items():
            if name not in merged or merged[name].shape != update.shape:
                raise self._misfit(name)
            merged[name] = _updated(merged[name], update)
        self._check_complete(tensors, prefix, base)
        self._check_experts(tensors, prefix, base)
        return merged

    def _trained_prefix(self, prefix: str) -> str:
        """The config has the names of the model that was trained, which may have been multimodal."""
        return next((found[0] for name in self._stored_modules if (found := TEXT_MODEL.match(name))), prefix)

    def _misfit(self, name: str) -> ModelError:
        return self._config.refuse(
            f"{name} does not fit the model, or the rank in its config; was it trained for another base?"
        )

    def _scale(self, name: str) -> float:
        rank = self._value("r", "rank_pattern", name)
        divisor = math.sqrt(rank) if self._config.flag("use_rslora") else rank
        return self._value("lora_alpha", "alpha_pattern", name) / divisor

    def _update(
        self, parameter: str, parts: Mapping[str, StoredTensor], counts: Collection[int]
    ) -> tuple[LowRank, int]:
        """Returns the update of a parameter, and which of the `counts` of matrices it is for."""
        if sorted(parts) != ["lora_A", "lora_B"]:
            raise self._config.refuse(f"{parameter} needs lora_A and lora_B, but has {sorted(parts)}")
        left, right = parts["lora_B"], parts["lora_A"]
        rank = self._value("r", "rank_pattern", parameter)
        for count in counts:
            if len(right.shape) == 2 and left.shape[1:] == right.shape[:1] == (count * rank,):
                return LowRank(left, right, self._scale(parameter)), count
        raise self._misfit(parameter)

    def _expert_updates(self, module: str, trained: str, experts: Experts) -> dict[str, StoredTensor]:
        parameters = [name for name in STACKS if is_target_parameter(self._config, f"{trained}.{name}")]
        stored = [self._modules[name] for name in (module + _INNER, module) if name in self._modules]
        if len(parameters) != len(stored):
            raise self._config.refuse(
                f"it updates {len(stored)} parameters of {trained}, but target_parameters in its config"
                f" names {len(parameters)} of {' and '.join(STACKS)}"
            )
        updates = {
            name: self._update(f"{trained}.{name}", parts, experts.counts)
            for name, parts in zip(parameters, stored, strict=True)
        }
        return stacked_updates(self._config, updates, experts.hidden)

    def _check_experts(self, tensors: Mapping[str, StoredTensor], prefix: str, base: str) -> None:
        """Refuses an adapter that lacks a layer's experts although its config names them."""
        adapted = {name.rsplit(".", 2)[0] for name in self._modules if name.endswith(".experts")}
        for layer in {name.removeprefix(base).rsplit(".", 5)[0] for name in tensors if ".experts.0." in name}:
            names = [f"{self._trained_prefix(prefix)}{layer}.mlp.experts.{name}" for name in STACKS]
            wanted = [name for name in names if is_target_parameter(self._config, name)]
            if wanted and not adapted & {prefix + layer, layer}:
                raise self._config.refuse(
                    f"it has no tensors for {wanted[0]}, which target_parameters in its config names:"
                    " it is incomplete, or was trained for another base"
                )

    def _check_complete(self, tensors: Mapping[str, StoredTensor], prefix: str, base: str) -> None:
        """Refuses an adapter that lacks a module of the base which its config names."""
        trained_prefix = self._trained_prefix(prefix)
        # PEFT passes over experts if transformers holds them in one tensor.
        adapts_experts = any(re.search(r"\.experts\.\d", name) for name in self._modules)
        for name, tensor in tensors.items():
            module, _, kind = name.rpartition(".")
            if kind != "weight" or (".experts." in module and not adapts_experts):
                continue
            trained = module
            if module != "lm_head":
                trained = trained_prefix + module.removeprefix(base)
                module = prefix + module.removeprefix(base)
            parts = self._modules.get(module) or self._modules.get(module.removeprefix(prefix), {})
            if is_saved_whole(self._config, trained):
                missing = "weight" not in parts
                key = "modules_to_save"
            else:
                missing = len(tensor.shape) == 2 and is_target(self._config, trained)
                key = "target_modules"
                missing = missing and not parts.keys() & {"lora_A", "lora_embedding_A"}
            if missing:
                raise self._config.refuse(
                    f"it has no tensors for {trained}, which {key} in its config names: it is incomplete,"
                    " or was trained for another base"
                )

    def _merged(self, module: str, parts: dict[str, StoredTensor], base: StoredTensor | None) -> StoredTensor:
        embeds = "lora_embedding_A" in parts
        rank = self._value("r", "rank_pattern", module)
        names = ["lora_embedding_A", "lora_embedding_B"] if embeds else ["lora_B", "lora_A"]
        dora = ["lora_magnitude_vector"] if self._config.flag("use_dora") else []
        if sorted(parts) != sorted(names + dora):
            raise self._config.refuse(
                f"{module} has {', '.join(sorted(parts))}, but its config implies {', '.join(names + dora)}"
            )
        left, right = (parts[name].transpose() if embeds else parts[name] for name in names)
        magnitude = parts.get("lora_magnitude_vector")
        shape = base.shape if base else ()
        if (
            not base
            or len(shape) != 2
            or (left.shape, right.shape) != ((shape[0], rank), (rank, shape[1]))
            or (magnitude and magnitude.shape != (shape[1 if embeds else 0],))
        ):
            raise self._misfit(module)
        merged = _Merged(base, left, right, self._scale(module), magnitude, embeds)
        return _like(StoredTensor.whole(merged.read, "F32", shape), base)


def _updated(base: StoredTensor, update: StoredTensor) -> StoredTensor:
    def read(index: Index) -> Tensor:
        rows, columns = index
        return (base.cut(1, columns)[rows].double() + update.cut(1, columns)[rows]).float()

    return _like(StoredTensor.whole(read, "F32", base.shape), base)


def _like(tensor: StoredTensor, old: StoredTensor) -> StoredTensor:
    """Has a tensor held as the one that it replaces was, or in int8 if that was quantised."""
    quantized = old.quant_state or (old.held_as and old.held_as.group_size)
    return replace(tensor, dtype=old.dtype, held_as=INT8 if quantized else FORMATS.get(old.dtype))
