"""Opens the target and its draft model, checks that they fit in memory, and only then loads them."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from specfast import machine
from specfast.backends.base import Backend, Format
from specfast.backends.state import NODES, PAGE, Sampler, Step
from specfast.cache import PagePool, bytes_per_token, pages_for
from specfast.drafters.model import DraftModel
from specfast.drafters.siblings import sibling
from specfast.errors import CapacityError, ModelError, SettingError
from specfast.models import llama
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

_HEADROOM = 400 << 20  # bytes for activations, logits and the rows being packed
_SHORTEST_CONTEXT = 256  # below this, memory is not short but lacking


@dataclass(frozen=True)
class Opened:
    """A checked model of which no weight has been read."""

    name: str
    config: Config
    tensors: dict[str, Stored]
    format: Format


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"


class Loader:
    def __init__(self, backend: Backend, dtype: Format | None, tokenizer: "Tokenizer | None") -> None:
        self._backend, self._dtype, self._tokenizer = backend, dtype, tokenizer
        self._free = machine.free_memory(backend.device) - _HEADROOM  # less what has been opened

    def open(self, files: ModelFiles, config: Config, quantize: Format | None) -> Opened:
        def measure(format: Format, tied: bool) -> int:
            needed = llama.weight_bytes(config, self._backend, format, tied)
            if needed > self._free:
                remedy = (
                    "a smaller model"
                    if quantize == "int4"
                    else "quantize='int8' or 'int4', or a smaller model"
                )
                raise CapacityError(
                    f"the weights of {files.name} need {_size(needed)} of memory,"
                    f" but {_size(max(self._free, 0))} is free: try {remedy}"
                )
            return needed

        measure(quantize or "bfloat16", config.tied)  # the least it can be, ahead of a long download
        tensors = llama.find_tensors(files, config)
        # Widening a stored weight changes no value, so "float32" leaves it as it is.
        format = quantize or (self._dtype != "float32" and self._dtype) or stored_format(tensors)
        self._free -= measure(format, llama.is_tied(tensors))
        return Opened(files.name, config, tensors, format)

    def open_draft(self, draft: str | os.PathLike[str] | None, target: ModelFiles) -> Opened | None:
        if draft is None or draft == "lookup":
            return None
        if draft != "auto":
            return self._open_draft_model(draft, target)
        name = sibling(target.name) if target.on_hub else None
        if name is None:
            log.info("drafting by lookup, as no draft model is known for %s", target.name)
            return None
        try:
            opened = self._open_draft_model(name, target)
        except (ModelError, CapacityError) as error:
            warnings.warn(f"drafting by lookup, as the draft model cannot be had: {error}", stacklevel=3)
            return None
        log.info("drafting with %s", name)
        return opened

    def _open_draft_model(self, name: str | os.PathLike[str], target: ModelFiles) -> Opened:
        files, tokenizer = ModelFiles(name), self._tokenizer
        config = read_config(files)
        own = load_tokenizer(files) if tokenizer is not None else None
        if tokenizer is not None and own is not None and not same_tokens(tokenizer, own):
            raise ModelError(
                f"the draft model {files.name} has another tokenizer than {target.name}:"
                " take one of the same family, or draft='lookup'"
            )
        # A draft model's rounding cannot change the output, only how often it is right.
        return self.open(
            files, config, "int8" if self._backend.name == "cpu" and self._dtype != "float32" else None
        )

    def size_cache(
        self, target: Opened, draft: Opened | None, max_context: int | None, cache_tokens: int | None
    ) -> tuple[int, int]:
        """The context, and the tokens in the pool."""
        longest = target.config.context
        if max_context and max_context > longest:
            raise SettingError(f"max_context is {max_context}, but {target.name} has a context of {longest}")
        if max_context and cache_tokens and cache_tokens < max_context:
            raise SettingError(f"cache_tokens ({cache_tokens}) must be at least max_context ({max_context})")
        context = max_context or min(longest, cache_tokens or longest)
        tokens = cache_tokens or context
        each = sum(bytes_per_token(model.config, self._backend) for model in (target, draft) if model)
        fitting = self._free // (each * PAGE) * PAGE - NODES
        if tokens <= fitting:
            return context, tokens
        if max_context or cache_tokens or fitting < _SHORTEST_CONTEXT:
            raise CapacityError(
                f"a cache of {tokens} tokens needs {_size(pages_for(tokens) * PAGE * each)} of memory, but"
                f" {_size(self._free)} is free beside the weights, enough for {max(fitting, 0)} tokens:"
                " lower max_context or cache_tokens, or quantize"
            )
        log.warning("memory is short: the context is %d tokens instead of %d", fitting, longest)
        return fitting, fitting

    def load(
        self, target: Opened, draft: Opened | None, context: int, tokens: int
    ) -> tuple[Target, DraftModel | None]:
        backend, vocabulary = self._backend, target.config.vocabulary
        step, sampler = Step(backend.max_rows, 1, backend.device), Sampler(vocabulary, 1, backend.device)

        def build(model: Opened) -> tuple[Decoder, PagePool]:
            # A draft model must not propose ids that only its own padding has.
            config = replace(model.config, vocabulary=min(model.config.vocabulary, vocabulary))
            stored = llama.stored_weights(model.tensors, config, backend, model.format)
            weights = pack_weights(model.name, stored, config, backend)
            own = min(config.context, context)
            return Decoder(config, weights, backend, step, own), PagePool(config, backend, tokens, own)

        return Target(*build(target), sampler), DraftModel(*build(draft), sampler) if draft else None
