"""Divides the memory that the weights leave among the context, the pool of pages and the request slots."""

import sys
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from specfast.backends.base import Backend
from specfast.backends.state import MAX_OUTPUTS, NODES, PAGE
from specfast.errors import CapacityError
from specfast.models.config import ModelConfig
from specfast.runtime.kv_pool import pages_for, pool_bytes
from specfast.settings import MAX_BATCH, EngineArgs

_SHORTEST_CONTEXT = 256  # If not even this many tokens fit, the model is refused.
_FEWEST_SLOTS = 8  # This is the default `max_batch` on a CPU, and the least one on a GPU.
_USUAL_REQUEST = 1024  # By default a GPU gets no more slots than its pool has requests of this many tokens.
# By default a GPU's pool grows to this many full contexts, or to this many tokens a slot if that is more.
_GPU_CONTEXTS = 8
_LONG_REQUEST = 4096


class CacheSize(NamedTuple):
    context: int  # One request may have this many tokens.
    tokens: int  # The pool holds this many for all requests together.
    max_batch: int  # This many requests have a slot.


def gigabytes(count: int) -> str:
    return f"{max(count, 0) / 1e9:,.2f} GB"


def widest_head(config: ModelConfig) -> int:
    return max((spec.head_dim for spec in config.kv_specs), default=0)  # A drafter may have no cache.


def fewest_slots(args: EngineArgs) -> int:
    return args.max_batch or _FEWEST_SLOTS


def logits_bytes(vocabulary: int, backend: Backend, max_batch: int) -> int:
    """Returns the memory of a float32 for each token of the vocabulary, in each output row of a pass."""
    return 4 * vocabulary * min(backend.buckets[-1], max_batch * NODES, MAX_OUTPUTS)


def sampling_bytes(vocabulary: int, backend: Backend, max_batch: int) -> int:
    """Returns the memory of two models' logits, the scratch for sampling, and each slot's sampler state."""
    return 3 * logits_bytes(vocabulary, backend, max_batch) + 8 * vocabulary * max_batch


@dataclass(frozen=True)
class CacheBudget:
    args: EngineArgs
    config: ModelConfig  # This describes the rank's shard of the target.
    backend: Backend
    free: int  # These bytes are left by the weights, and by sampling with the fewest slots.
    free_before: int  # These were free before the weights.
    draft_bytes_per_token: int = 0
    most_draft_tokens: int = sys.maxsize
    draft_bytes_per_slot: int = 0

    def size(self, longest: int, remedy: str = "") -> CacheSize:
        """Gives the context what it can have beside the fewest slots, and then adds slots and pages.

        `longest` is the model's default context. `remedy` ends the error if the cache does not fit.
        """
        args = self.args
        slots = fewest_slots(args)
        context = self._context(longest, slots, remedy)
        if self.backend.device.type != "cuda":
            return CacheSize(context, args.cache_tokens or context, slots)
        size = self._gpu_size(context, slots)
        while not args.max_batch and 2 * size.max_batch <= MAX_BATCH:
            if not self._suits(larger := self._gpu_size(context, 2 * size.max_batch)):
                break
            size = larger
        return size

    def _needed(self, pages: int, slots: int) -> int:
        """Returns the memory of a pool with these pages and slots, and of all that grows with them."""
        config = self.config
        backend = self.backend
        caches = pool_bytes(config, backend, pages, slots, self.args.prefix_cache, backend.buckets[-1])
        # Each width of head has a table of cosines and sines.
        rope = pages * PAGE * 4 * sum({spec.head_dim for spec in config.kv_specs})
        draft = min(pages, pages_for(self.most_draft_tokens)) * PAGE * self.draft_bytes_per_token
        # What the drafter and sampling take for the fewest slots is no part of `free`.
        fewest = fewest_slots(self.args)
        draft += (slots - fewest) * self.draft_bytes_per_slot
        sampling, counted = (sampling_bytes(config.vocabulary, backend, each) for each in (slots, fewest))
        return caches + rope + draft + sampling - counted

    def _held_by(self, memory: int, slots: int) -> int:
        """Returns the tokens of the largest pool that fits in this many bytes."""
        pages = bisect_right(range(1 << 48), memory, key=lambda pages: self._needed(pages, slots)) - 1
        return max(pages * PAGE - NODES, 0)

    def _context(self, longest: int, slots: int, remedy: str) -> int:
        """Returns the context that is asked for, or by default as much of the longest as fits."""
        args = self.args
        context = args.max_context or min(longest, args.cache_tokens or longest)
        tokens = args.cache_tokens or context
        is_default = not (args.max_context or args.cache_tokens)
        fitting = self._held_by(self.free, slots)
        if is_default and self.backend.device.type == "cuda":
            # A GPU's pool takes all its memory at once, so the context gets only half of what the weights
            # leave. Recurrent states take the same room at any context, so they count as weights.
            half = self._held_by((self.free + self._needed(0, slots)) // 2, slots)
            fitting = max(half, min(fitting, _SHORTEST_CONTEXT))
        if tokens <= fitting:
            return context
        if is_default and fitting >= _SHORTEST_CONTEXT:
            return fitting
        raise CapacityError(
            f"a cache of {tokens} tokens needs {gigabytes(self._needed(pages_for(tokens), slots))} of memory,"
            f" but {gigabytes(self.free)} is free beside the weights, enough for {fitting} tokens: lower"
            f" max_context{', max_batch' if self.config.is_recurrent else ''} or cache_tokens, or quantize"
            + remedy
        )

    def _gpu_size(self, context: int, slots: int) -> CacheSize:
        """Adds spare pages to the context, as long as half of the GPU stays free for a second engine."""
        wanted = max(_GPU_CONTEXTS * context, slots * min(context, _LONG_REQUEST))
        fitting = self._held_by(self.free - self.free_before // 2, slots)
        return CacheSize(context, self.args.cache_tokens or max(context, min(wanted, fitting)), slots)

    def _suits(self, size: CacheSize) -> bool:
        """Says whether the pool can keep so many slots busy, and whether they are cheap enough.

        A slot has its own sampler state, recurrent states and sliding windows. Those beyond the fewest may
        take a quarter of what the weights leave.
        """
        pages = pages_for(size.tokens)
        needed = self._needed(pages, size.max_batch)
        return (
            size.tokens >= size.max_batch * min(size.context, _USUAL_REQUEST)
            and needed <= self.free
            and needed - self._needed(pages, _FEWEST_SLOTS) <= self.free // 4
        )
