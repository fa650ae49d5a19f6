"""Opens the target and its draft model, checks that they fit in memory, and only then loads them."""

import os
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import torch

from specfast import machine
from specfast.backends.base import Backend, Format
from specfast.backends.state import NODES, PAGE, Sampler, Step
from specfast.cache import PagePool, pages_for
from specfast.drafters.block import BlockModel
from specfast.drafters.model import DraftModel
from specfast.drafters.siblings import sibling
from specfast.errors import CapacityError, ModelError, SettingError
from specfast.models import dflash
from specfast.models.config import Config
from specfast.models.decoder import Decoder
from specfast.models.families import read_config
from specfast.models.files import ModelFiles
from specfast.models.opened import Opened
from specfast.models.packing import pack_weights
from specfast.models.shard import Shard, rank_counts
from specfast.models.tokenizer import load_tokenizer, same_tokens
from specfast.notices import log
from specfast.parallel import launch
from specfast.parallel.calls import Follower
from specfast.parallel.group import Group
from specfast.target import Target

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Drafting = DraftModel | BlockModel

_HEADROOM = 400 << 20  # bytes for activations, logits and the rows being packed
_GPU_HEADROOM = 1 << 30  # also for attention's partial sums, the graphs and the compiled kernels
_GPU_CONTEXTS = 8  # the most that a GPU's cache holds by default
_SHORTEST_CONTEXT = 256  # below this, memory is not short but lacking


@dataclass(frozen=True)
class _Plan:
    target: Opened
    draft: Opened | None
    context: int
    cache_tokens: int


def _size(count: int) -> str:
    return f"{max(count, 0) / 1e9:,.2f} GB"


@dataclass
class Loader:
    files: ModelFiles
    config: Config
    tokenizer: "Tokenizer | None"
    backend: Backend
    _: KW_ONLY
    dtype: Format | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    group: Group | None = None
    lanes: int = 1
    prefix_cache: bool = False

    def __post_init__(self) -> None:
        wanted, longest = self.max_context, self.config.context
        if wanted and wanted > longest:
            raise SettingError(f"max_context is {wanted}, but {self.files.name} has a context of {longest}")
        if wanted and self.cache_tokens and self.cache_tokens < wanted:
            raise SettingError(f"cache_tokens ({self.cache_tokens}) must be at least max_context ({wanted})")
        self._on_gpu = self.backend.device.type == "cuda"
        self._free = machine.free_memory(self.backend.device)
        if self.group and not self._on_gpu:
            self._free //= launch.local_count()
        self._free -= _GPU_HEADROOM if self._on_gpu else _HEADROOM
        # Two models' logits, sampling's scratch, and each lane's sampler.
        outputs = min(self.backend.buckets[-1], self.lanes * NODES)
        self._free -= 4 * self.config.vocabulary * (3 * outputs + self.lanes * (NODES + 2)) * self._on_gpu
        self._leads = not (self.group and self.group.rank)

    def plan(self, quantize: Format | None, draft: str | os.PathLike[str] | None) -> _Plan:
        """Several ranks get the sizes that all have room for. Only rank 0 drafts."""
        if self.group is None:
            return self._plan(Shard(self.config), quantize, draft)
        shard = Shard(self.config, self.group.rank, self.group.count)
        own = self.group.on_all(lambda: self._plan(shard, quantize, draft if self._leads else None))
        shapes = {name: tensor.shape for name, tensor in own.target.tensors.items()}
        model = shapes, own.target.format, self.backend.name, self.backend.dtype, self.lanes
        contexts, pools, models = zip(*self.group.values((own.context, own.cache_tokens, model)), strict=True)
        if any(other != model for other in models):
            raise SettingError(
                "the ranks differ in their model, quantize, dtype, backend or max_batch: give all the same"
            )
        if self._leads and min(contexts) < own.context:
            log.warning("memory is short on another rank: the context is %d tokens", min(contexts))
        return replace(own, context=min(contexts), cache_tokens=min(pools))

    def _plan(self, shard: Shard, quantize: Format | None, draft: str | os.PathLike[str] | None) -> _Plan:
        target = self._open(self.files, shard, quantize, self._free)
        if draft is None or draft == "lookup":
            return self._fit(target, None)
        if draft != "auto":
            return self._fit(target, self._open_draft(draft, target))
        name = sibling(target.name)
        if name is None:
            plan = self._fit(target, None)
            log.info("drafting by lookup, as no draft model is known for %s", target.name)
            return plan
        try:
            plan = self._fit(target, self._open_draft(name, target))
            log.info("drafting with %s", name)
        except (ModelError, CapacityError) as error:
            plan = self._fit(target, None)
            warnings.warn(f"drafting by lookup, as the draft model cannot be had: {error}", stacklevel=3)
        return plan

    def _open(
        self,
        files: ModelFiles,
        shard: Shard,
        quantize: Format | None,
        free: int,
        block: dflash.BlockConfig | None = None,
    ) -> Opened:
        def fitting(model: Opened) -> Opened:
            if (needed := model.weight_bytes(self.backend)) > free:
                ways = [] if quantize == "int4" or shard.whole.four_bit else ["quantize='int8' or 'int4'"]
                ways += ["a smaller model", *(self._more_ranks(model) if files is self.files else [])]
                raise CapacityError(
                    f"the weights of {files.name} need {_size(needed)} of memory,"
                    f" but {_size(free)} is free: try {', or '.join(ways)}"
                )
            return model

        if shard.whole.head_dim > self.backend.max_head_dim:
            raise ModelError(
                f"{files.name} has a head_dim of {shard.whole.head_dim}, and the {self.backend.name} back end"
                f" takes at most {self.backend.max_head_dim}: choose the slow backend='reference'"
            )
        model = fitting(Opened.estimate(files.name, shard, quantize, block))  # ahead of a long download
        # Widening a stored weight changes no value, so "float32" leaves it as it is.
        return fitting(model.found_in(files, quantize or (None if self.dtype == "float32" else self.dtype)))

    def _more_ranks(self, model: Opened) -> list[str]:
        """Ranks on one machine's CPU would share its memory, so each needs another."""
        counts = [count for count in rank_counts(self.config) if count > model.shard.count]
        if not counts:
            return []
        enough = (n for n in counts if model.with_ranks(n).weight_bytes(self.backend) <= 0.9 * self._free)
        count = next(enough, counts[-1])
        here = max(torch.cuda.device_count(), 1) if self._on_gpu else 1
        return [
            f"{count} {'GPUs' if self._on_gpu else 'machines'}: `{launch.command(model.name, count, here)}`"
        ]

    def _open_draft(self, name: str | os.PathLike[str], target: Opened) -> Opened:
        files = ModelFiles(name)
        # A drafter's rounding cannot change the output, only how often it is right.
        quantize: Format | None = "int8" if self.backend.name == "cpu" and self.dtype != "float32" else None
        free = self._free - target.weight_bytes(self.backend)
        if dflash.looks_like_one(files):
            block = dflash.read_config(files, self.config, self.tokenizer)
            return self._open(files, Shard(block.decoder), quantize, free, block)
        config = read_config(files)
        own = None if self.tokenizer is None else load_tokenizer(files)
        if self.tokenizer is not None and own is not None and not same_tokens(self.tokenizer, own):
            raise ModelError(
                f"the draft model {files.name} has another tokenizer than {target.name}:"
                " take one of the same family, or draft='lookup'"
            )
        return self._open(files, Shard(config), quantize, free)

    def _fit(self, target: Opened, draft: Opened | None) -> _Plan:
        """Sizes the context and the cache."""
        models, longest = [target, draft] if draft else [target], self.config.context
        context = self.max_context or min(longest, self.cache_tokens or longest)
        tokens = self.cache_tokens or context
        free = self._free - sum(model.weight_bytes(self.backend) for model in models)
        page = PAGE * sum(model.bytes_per_token(self.backend) for model in models)

        def held_by(size: int) -> int:
            return max(size // page * PAGE - NODES, 0)

        fitting = held_by(free)
        if self._on_gpu and not self.cache_tokens:
            # A GPU's pool takes all its memory at once, so it leaves room for a second engine: the
            # context gets half of what the weights leave, and spare pages only fill up the first half.
            tokens = max(tokens, min(_GPU_CONTEXTS * context, held_by(free - self._free // 2)))
            if not self.max_context:
                fitting = max(held_by(free // 2), min(fitting, _SHORTEST_CONTEXT))
        if tokens <= fitting:
            return _Plan(target, draft, context, tokens)
        if self.max_context or self.cache_tokens or fitting < _SHORTEST_CONTEXT:
            raise CapacityError(
                f"a cache of {tokens} tokens needs {_size(pages_for(tokens) * page)} of memory, but"
                f" {_size(free)} is free beside the weights, enough for {fitting} tokens: lower"
                " max_context or cache_tokens, or quantize" + (", or set draft='lookup'" if draft else "")
            )
        remedy = "; max_context can claim the rest of the GPU's memory" if self._on_gpu else ""
        if self._leads:
            log.warning("memory is short: the context is %d tokens instead of %d%s", fitting, longest, remedy)
        return _Plan(target, draft, fitting, fitting)

    def load(self, plan: _Plan) -> tuple[Target, Drafting | None] | Follower:
        backend, vocabulary = self.backend, self.config.vocabulary
        step = Step(backend.buckets[-1], self.lanes, backend.device)

        def build(model: Opened, group: Group | None) -> tuple[Decoder, PagePool]:
            config = model.config(vocabulary)
            weights = pack_weights(model.name, model.weights(vocabulary), config, backend, group)
            context = min(config.context, plan.context)
            pool = PagePool(config, backend, plan.cache_tokens, context, self.lanes, self.prefix_cache)
            return Decoder(config, weights, backend, step, context, group=group), pool

        if not self._leads:
            return Follower(*build(plan.target, self.group))
        sampler = Sampler(vocabulary, self.lanes, backend.device)
        target, draft = Target(*build(plan.target, self.group), sampler), plan.draft
        if draft and draft.block:
            stored = dflash.StoredBlock(draft.tensors, draft.block, draft.format)
            return target, BlockModel(
                draft.block, *stored.load(draft.name, target.decoder.weights, backend), target
            )
        return target, DraftModel(*build(draft, None), sampler) if draft else None
