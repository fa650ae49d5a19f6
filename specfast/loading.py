"""Opens the target and its draft model, checks that they fit in memory, and only then loads them."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from specfast import machine
from specfast.backends.base import Backend, Format
from specfast.backends.state import NODES, PAGE, Sampler, Step
from specfast.cache import PagePool, bytes_per_token, pages_for
from specfast.drafters.block import BlockModel
from specfast.drafters.model import DraftModel
from specfast.drafters.siblings import sibling
from specfast.errors import CapacityError, ModelError, SettingError
from specfast.models import dflash, llama
from specfast.models.checkpoint import Stored, stored_format
from specfast.models.config import Config, read_config
from specfast.models.decoder import Decoder
from specfast.models.files import ModelFiles
from specfast.models.packing import pack_weights
from specfast.notices import log
from specfast.prompts import load_tokenizer, same_tokens
from specfast.target import Target

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Drafting = DraftModel | BlockModel

_HEADROOM = 400 << 20  # bytes for activations, logits and the rows being packed
_GPU_HEADROOM = 1 << 30  # also for attention's partial sums, the graphs and the compiled kernels
_GPU_CONTEXTS = 8  # the most that a GPU's cache holds by default
_SHORTEST_CONTEXT = 256  # below this, memory is not short but lacking


@dataclass(frozen=True)
class _Opened:
    """A checked model of which no weight has been read."""

    name: str
    config: Config
    tensors: dict[str, Stored]
    format: Format
    weight_bytes: int
    block: dflash.BlockConfig | None = None


@dataclass(frozen=True)
class _Plan:
    target: _Opened
    draft: _Opened | None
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
    dtype: Format | None
    max_context: int | None
    cache_tokens: int | None

    def __post_init__(self) -> None:
        wanted, longest = self.max_context, self.config.context
        if wanted and wanted > longest:
            raise SettingError(f"max_context is {wanted}, but {self.files.name} has a context of {longest}")
        if wanted and self.cache_tokens and self.cache_tokens < wanted:
            raise SettingError(f"cache_tokens ({self.cache_tokens}) must be at least max_context ({wanted})")
        self._on_gpu = self.backend.device.type == "cuda"
        self._free = machine.free_memory(self.backend.device) - (_GPU_HEADROOM if self._on_gpu else _HEADROOM)

    def plan(self, quantize: Format | None, draft: str | os.PathLike[str] | None) -> _Plan:
        target = self._open(self.files, self.config, quantize, self._free)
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
        config: Config,
        quantize: Format | None,
        free: int,
        block: dflash.BlockConfig | None = None,
    ) -> _Opened:
        def measure(format: Format, tied: bool) -> int:
            ops = self.backend
            needed = (
                dflash.weight_bytes(block, ops, format)
                if block
                else llama.weight_bytes(config, ops, format, tied)
            )
            if needed > free:
                remedy = "" if quantize == "int4" else "quantize='int8' or 'int4', or "
                raise CapacityError(
                    f"the weights of {files.name} need {_size(needed)} of memory,"
                    f" but {_size(free)} is free: try {remedy}a smaller model"
                )
            return needed

        if config.head_dim > self.backend.max_head_dim:
            raise ModelError(
                f"{files.name} has a head_dim of {config.head_dim}, and the {self.backend.name} back end"
                f" takes at most {self.backend.max_head_dim}: choose the slow backend='reference'"
            )
        measure(quantize or "bfloat16", config.tied)  # the least it can be, ahead of a long download
        tensors = dflash.find_tensors(files, block) if block else llama.find_tensors(files, config)
        # Widening a stored weight changes no value, so "float32" leaves it as it is.
        format = quantize or (self.dtype != "float32" and self.dtype) or stored_format(tensors)
        return _Opened(
            files.name, config, tensors, format, measure(format, not block and llama.is_tied(tensors)), block
        )

    def _open_draft(self, name: str | os.PathLike[str], target: _Opened) -> _Opened:
        files = ModelFiles(name)
        # A drafter's rounding cannot change the output, only how often it is right.
        quantize: Format | None = "int8" if self.backend.name == "cpu" and self.dtype != "float32" else None
        free = self._free - target.weight_bytes
        if dflash.looks_like_one(files):
            block = dflash.read_config(files, target.config, self.tokenizer)
            return self._open(files, block.decoder, quantize, free, block)
        config = read_config(files)
        own = None if self.tokenizer is None else load_tokenizer(files)
        if self.tokenizer is not None and own is not None and not same_tokens(self.tokenizer, own):
            raise ModelError(
                f"the draft model {files.name} has another tokenizer than {target.name}:"
                " take one of the same family, or draft='lookup'"
            )
        return self._open(files, config, quantize, free)

    def _fit(self, target: _Opened, draft: _Opened | None) -> _Plan:
        """Sizes the context and the cache."""
        models, longest = [target, draft] if draft else [target], self.config.context
        context = self.max_context or min(longest, self.cache_tokens or longest)
        tokens = self.cache_tokens or context
        free = self._free - sum(model.weight_bytes for model in models)
        page = PAGE * sum(bytes_per_token(model.config, self.backend) for model in models)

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
        log.warning("memory is short: the context is %d tokens instead of %d%s", fitting, longest, remedy)
        return _Plan(target, draft, fitting, fitting)

    def load(self, plan: _Plan) -> tuple[Target, Drafting | None]:
        backend, vocabulary = self.backend, self.config.vocabulary
        step, sampler = Step(backend.buckets[-1], 1, backend.device), Sampler(vocabulary, 1, backend.device)

        def build(model: _Opened) -> tuple[Decoder, PagePool]:
            # A draft model must not propose ids that only its own padding has.
            config = replace(model.config, vocabulary=min(model.config.vocabulary, vocabulary))
            stored = llama.stored_weights(model.tensors, config, backend, model.format)
            weights = pack_weights(model.name, stored, config, backend)
            context = min(config.context, plan.context)
            pool = PagePool(config, backend, plan.cache_tokens, context)
            return Decoder(config, weights, backend, step, context), pool

        target, draft = Target(*build(plan.target), sampler), plan.draft
        if draft and draft.block:
            weights = dflash.load(
                draft.name, draft.tensors, draft.block, target.decoder.weights, backend, draft.format
            )
            return target, BlockModel(draft.block, *weights, target)
        return target, DraftModel(*build(draft), sampler) if draft else None
