"""Opens the target, checks that it and a drafter fit in memory, and only then loads them."""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from specfast.backends.base import Backend
from specfast.backends.formats import FLOATS, INT8, QUANTIZED, WeightFormat
from specfast.backends.select import pick_dtype
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import GgufFiles
from specfast.distributed import launch
from specfast.distributed.group import DryGroup, TensorParallelGroup
from specfast.errors import CapacityError, ModelError, SettingError
from specfast.loader.packing import Packer, bytes_read, pack_model
from specfast.loader.shard import Shard, rank_counts
from specfast.loader.sizing import (
    CacheBudget,
    CacheSize,
    fewest_slots,
    gigabytes,
    logits_bytes,
    sampling_bytes,
    widest_head,
)
from specfast.loader.spec import ModelSpec, Spec
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.runtime.kv_pool import KVPool, pages_for
from specfast.runtime.target import Target
from specfast.settings import EngineArgs
from specfast.text.tokenizer_files import load_tokenizer
from specfast.utils import machine
from specfast.utils.logging import log

_HEADROOM = 400 << 20  # These bytes stay free for activations and the rows being packed.
_GPU_HEADROOM = 1 << 30  # On a GPU, these are for the kernels' scratch, the graphs and the compiled code.


class Loader:
    """Holds the target's description and the memory budget, for the engine and for its drafter."""

    def __init__(
        self,
        args: EngineArgs,
        files: ModelFiles,
        config: ModelConfig,
        backend: Backend,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self.files = files
        self.config = config
        self.backend = backend
        self._args = args
        self._group = group
        self._on_gpu = backend.device.type == "cuda"
        self.is_driver = not (group and group.rank)
        self.prefix_cache = args.prefix_cache
        self.max_batch = fewest_slots(args)  # On a GPU, `size_cache` may add more.
        wanted = args.max_context
        pool = args.cache_tokens
        if wanted and wanted > config.context:
            raise SettingError(f"max_context is {wanted}, but {files.name} has a context of {config.context}")
        if wanted and pool and pool < wanted:
            raise SettingError(f"cache_tokens ({pool}) must be at least max_context ({wanted})")

        dtype = pick_dtype(args.dtype)
        # Widening a stored weight changes no value, so float32 leaves the weights as they are.
        self._rounding = FLOATS[dtype] if dtype and dtype != torch.float32 else None
        self._exact = dtype == torch.float32
        # Quantising a drafter cannot change the output.
        self.draft_format = INT8 if backend.name == "cpu" and dtype != torch.float32 else self._rounding
        self._free = self._free_memory()
        shard = Shard(config, group.rank, group.count) if group else Shard(config)
        quantize = QUANTIZED.get(args.quantize or "")
        estimate = ModelSpec.estimate(files.name, shard, quantize)
        self.tokenizer = load_tokenizer(files)
        self.target = self._open(files, estimate, quantize or self._rounding, self._free, self._remedies)

    def _free_memory(self) -> int:
        free = machine.free_memory(self.backend.device)
        if self._on_gpu:
            free -= _GPU_HEADROOM
        else:
            free = free // (launch.local_world_size() if self._group else 1) - _HEADROOM
        return free - sampling_bytes(self.config.vocabulary, self.backend, self.max_batch)

    def _open(
        self,
        files: ModelFiles,
        estimate: Spec,
        format: WeightFormat | None,
        free: int,
        remedies: Callable[[ModelSpec], list[str]],
    ) -> Spec:
        def fitting(model: Spec) -> Spec:
            if (needed := model.weight_bytes(self.backend)) > free:
                raise CapacityError(
                    f"the weights of {files.name} need {gigabytes(needed)} of memory,"
                    f" but {gigabytes(free)} is free: try {', or '.join(remedies(model))}"
                )
            return model

        if (head_dim := widest_head(estimate.shard.whole)) > self.backend.max_head_dim:
            raise ModelError(
                f"{files.name} has a head_dim of {head_dim}, and the {self.backend.name} back end"
                f" takes at most {self.backend.max_head_dim}: choose the slow backend='reference'"
            )
        if not isinstance(files, GgufFiles):
            fitting(estimate)  # The estimate can spare a long download.
        return fitting(replace(estimate, exact=self._exact).found_in(files, format))

    def _remedies(self, model: ModelSpec) -> list[str]:
        """Lists what would make the target fit. Ranks on a CPU need a machine each to gain memory."""
        narrowest = self._args.quantize == "int4" or self.config.quantization
        remedies = ["a smaller model"] if narrowest else ["quantize='int8' or 'int4'", "a smaller model"]
        if self.max_batch * 8 * self.config.vocabulary > _HEADROOM // 4:
            remedies.insert(0, "a lower max_batch")
        if counts := [count for count in rank_counts(self.config) if count > model.shard.rank.count]:
            # The first rank's shard is the largest.
            enough = (
                n
                for n in counts
                if replace(model, shard=Shard(self.config, 0, n)).weight_bytes(self.backend)
                <= 0.9 * self._free
            )
            count = next(enough, counts[-1])
            per_machine = max(torch.cuda.device_count(), 1) if self._on_gpu else 1
            command = launch.command(model.name, count, per_machine)
            remedies.append(f"{count} {'GPUs' if self._on_gpu else 'machines'}: `{command}`")
        return remedies

    def open_beside(self, files: ModelFiles, estimate: Spec, format: WeightFormat | None) -> Spec:
        """Finds a drafter's tensors. It checks before and after their download that they fit."""
        free = self._free - self.target.weight_bytes(self.backend)
        return self._open(
            files, estimate, format, free, lambda _: ["quantising the model", "a smaller drafter"]
        )

    def size_cache(
        self,
        draft_bytes: int = 0,
        draft_bytes_per_token: int = 0,
        most_draft_tokens: int = sys.maxsize,
        draft_bytes_per_slot: int = 0,
    ) -> CacheSize:
        """Sizes the context, the pool and the slots, given what the drafter's weights and cache take."""
        args = self._args
        free = self._free - self.target.weight_bytes(self.backend) - draft_bytes
        if self._on_gpu:
            free -= self._gpu_buffer_bytes(with_drafter=bool(draft_bytes))
        shard = self.target.shard.config
        draft_cache = draft_bytes_per_token, most_draft_tokens, draft_bytes_per_slot
        budget = CacheBudget(args, shard, self.backend, free, self._free, *draft_cache)
        longest = self.config.default_context or self.config.context
        size = budget.size(longest, ", or set draft='lookup'" if draft_bytes else "")
        if self.is_driver and size.context < longest and not (args.max_context or args.cache_tokens):
            remedy = "; max_context can claim the rest of the GPU's memory" if self._on_gpu else ""
            if shard.is_recurrent:
                remedy += f"; a max_batch below {self.max_batch} leaves more"
            log.warning(
                "memory is short: the context is %d tokens instead of %d%s", size.context, longest, remedy
            )
        return size

    def _gpu_buffer_bytes(self, with_drafter: bool) -> int:
        """Returns the memory of the passes' buffers, which on a GPU have too many rows for the headroom."""
        targets = self.target.buffer_bytes(self.backend)
        if not with_drafter:
            return targets
        # Under rejection sampling, each output row keeps the drafter's distribution.
        proposals = logits_bytes(self.config.vocabulary, self.backend, self.max_batch)
        return 2 * targets + proposals  # A drafter is taken to be as wide as the target.

    def load_target(self, size: CacheSize, backend: Backend) -> tuple[Decoder, KVPool]:
        """Reads and packs this rank's shard of the target, and allocates its pool.

        `backend` is the loader's own, or the one of a dry run.
        """
        batch = ForwardBatch(backend.buckets[-1], size.max_batch, backend.device)
        group = DryGroup(self._group) if self._group and backend is not self.backend else self._group
        pages = pages_for(size.tokens)
        return self._load(self.target, backend, batch, self.config.vocabulary, size.context, pages, group)

    def load_beside(
        self, target: Target, model: ModelSpec, vocabulary: int, most_tokens: int = sys.maxsize
    ) -> tuple[Decoder, KVPool]:
        """Loads a second model, cut to `vocabulary` tokens, which shares the target's forward batch.

        Its pool is as large as the target's, up to `most_tokens`.
        """
        context = min(target.decoder.context, most_tokens)
        pages = min(target.pool.size, pages_for(most_tokens))
        return self._load(model, target.backend, target.batch, vocabulary, context, pages, None)

    def _load(
        self,
        model: ModelSpec,
        backend: Backend,
        batch: ForwardBatch,
        vocabulary: int,
        context: int,
        pages: int,
        group: TensorParallelGroup | None,
    ) -> tuple[Decoder, KVPool]:
        config = replace(model.shard.config, vocabulary=vocabulary)
        stored = model.weights(vocabulary)
        if backend is self.backend:
            assert model.files
            weights = pack_model(model.files, stored, config, backend, group)
        else:  # A dry run has nothing to calibrate, to cache or to report.
            stored = replace(stored, bytes_per_pass=bytes_read(stored, backend))
            weights = Packer(backend, lambda: None).all(stored)
        context = min(config.context, context)
        max_rows = batch.max_rows if model is self.target else 0  # A drafter's sliding layers keep all pages.
        pool = KVPool(config, backend, pages, context, batch.max_batch, self.prefix_cache, max_rows)
        return Decoder(config, weights, backend, batch, context, group=group), pool
