"""The public entry point."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, overload

import torch

from specfast.backends import select
from specfast.drafters.block import BlockModel
from specfast.errors import PromptError, SettingError
from specfast.loading import Loader
from specfast.models.families import read_config
from specfast.models.files import ModelFiles
from specfast.models.shard import rank_counts
from specfast.models.tokenizer import load_tokenizer
from specfast.parallel import launch
from specfast.parallel.calls import Alone, Follower, Together
from specfast.parallel.group import Group
from specfast.prompts import Encoder, Prompt, is_batch
from specfast.request import Request
from specfast.results import Chunk, Result
from specfast.scheduler import Scheduler
from specfast.settings import AcceptanceHead, Settings, Speculate, choice, integer
from specfast.text import Detokenizer

_REJECTION_CHAIN = 4
_MAX_BATCH = 256


class Engine:
    """A model, its drafter and their cache. Requests from any number of threads run as one batch.

    Args:
        model: A hub id or a folder.
        draft: "auto" for a drafter that is known to suit, "lookup" for repeats in the text, the hub
            id or folder of a draft model or a DFlash drafter, or None for no speculation.
        quantize: "int8" or "int4", applied while loading. None keeps the weights as stored.
        dtype: "bfloat16" or "float16" round the weights to that. "float32" keeps the cache and
            the draft model in full precision too. A GPU also computes in it.
        device: "cpu", "cuda", "cuda:1" or "mps".
        backend: "cpu" for the C++ kernels, "triton" for the GPU kernels, "reference" for eager PyTorch.
        max_context: The most tokens of prompt and output together. By default the model's own,
            or less where memory is short.
        cache_tokens: The size of the pool that all requests share; by default one full context,
            or more on a GPU with room.
        max_batch: The most requests that run at once. Others wait.
        prefix_cache: False computes every prompt afresh, rather than reuse a start that is still cached.
        cuda_graphs: False launches each GPU kernel from Python, which is slower.
        tensor_parallel: How many processes, started by torchrun, share the model. All make the same
            calls in the same order, from one thread, and get rank 0's results.
        threads: For the C++ kernels; by default one for each core that may be used.
        revision: A branch, tag or commit of the model on the hub.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        draft: str | os.PathLike[str] | None = "auto",
        quantize: Literal["int8", "int4"] | None = None,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        backend: str = "auto",
        max_context: int | None = None,
        cache_tokens: int | None = None,
        max_batch: int = 8,
        prefix_cache: bool = True,
        cuda_graphs: bool = True,
        tensor_parallel: int = 1,
        threads: int | None = None,
        revision: str | None = None,
    ) -> None:
        for name, place in (("model", model), ("draft", "" if draft is None else draft)):
            if not isinstance(place, str | os.PathLike):
                raise SettingError(f"{name} must be a hub id or a folder, not {place!r}")
        if revision is not None and not isinstance(revision, str):
            raise SettingError(f"revision must be a branch, tag or commit, not {revision!r}")
        choice("quantize", quantize, (None, "int8", "int4"))
        choice("backend", backend, ("auto", "cpu", "triton", "reference"))
        for name, switch in (("cuda_graphs", cuda_graphs), ("prefix_cache", prefix_cache)):
            if not isinstance(switch, bool):
                raise SettingError(f"{name} must be True or False, not {switch!r}")
        lanes = integer("max_batch", max_batch, 1, _MAX_BATCH)
        max_context = None if max_context is None else integer("max_context", max_context, 2)
        cache_tokens = None if cache_tokens is None else integer("cache_tokens", cache_tokens, 2, 2**48)
        ranks = integer("tensor_parallel", tensor_parallel, 1)
        precision, device = select.pick_dtype(dtype), select.pick_device(device, backend, ranks > 1)
        threads = select.pick_threads(threads, ranks > 1)

        def prepare() -> Loader:
            files = ModelFiles(model, revision)
            config = read_config(files)
            launch.check(files.name, config.heads, rank_counts(config), ranks)
            ops = select.make_backend(backend, device, precision, config.dtype, threads, cuda_graphs)
            return Loader(
                files,
                config,
                load_tokenizer(files),
                ops,
                dtype=precision,
                max_context=max_context,
                cache_tokens=cache_tokens,
                group=group,
                lanes=lanes,
                prefix_cache=prefix_cache,
            )

        group = Group(device) if 1 < ranks == launch.processes() else None
        # Tensors made in inference mode could not be written outside it.
        with group.in_step() if group else nullcontext(), torch.inference_mode(False):
            loader = group.on_all(prepare) if group else prepare()
            plan = loader.plan(quantize, draft)
            loaded = loader.load(plan)
        follower = None
        if isinstance(loaded, Follower):
            follower = loaded
        else:
            self._scheduler = Scheduler(*loaded)
        self._calls = Together(group, follower) if group else Alone()
        self._config = config = loader.config
        self.backend_name: str = loader.backend.name
        self.tokenizer: Any = loader.tokenizer
        self.max_context: int = plan.context
        self._encoder = Encoder(self.tokenizer, config.vocabulary, plan.context)
        self._drafter_name = plan.draft.name if plan.draft else draft and "lookup"

    @overload
    def generate(self, prompt: Prompt, **settings: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **settings: Any) -> list[Result]: ...
    def generate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        """Continues text, token ids or chat messages. A list of those gives a list of results.

        The settings, with their defaults:
            max_new_tokens=256, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=None,
            repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, logit_bias=None,
            stop=(), stop_token_ids=(), ignore_eos=False, logprobs=None, skip_special_tokens=True,
            chat_template_kwargs=None, speculate="auto", acceptance="match"
        """

        def work() -> Result | list[Result]:
            checked = self._settings(settings)
            if not is_batch(prompt):
                return self._scheduler.generate([self._request(prompt, checked)])[0]
            return self._scheduler.generate([self._request(each, checked) for each in prompt])

        return self._calls.call(work)

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[Chunk, None, None]:
        """Like `generate` for one prompt, with a chunk for each round. The last one has the result."""

        def start() -> Generator[Chunk, None, None]:
            if is_batch(prompt):
                raise PromptError("stream takes one prompt: call it once for each, or use generate")
            return self._scheduler.stream(self._request(prompt, self._settings(settings)))

        return self._calls.stream(start)

    def score(self, prompt: str | Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        return self._calls.call(lambda: self._scheduler.score(self._encoder.encode(prompt, {}, room=0)))

    def warmup(self, **settings: Any) -> None:
        """Compiles and captures every pass, and runs a few rounds with these settings."""
        self._calls.call(lambda: self._warm_up(settings))

    def _warm_up(self, settings: Mapping[str, Any]) -> None:
        checked = self._settings({**settings, "max_new_tokens": 8, "ignore_eos": True})
        self._scheduler.warm_up()
        self._scheduler.generate([self._request([0], checked)])

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        self._calls.close()
        if hasattr(self, "_scheduler"):  # only rank 0 has one
            self._scheduler.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        settings = Settings.of(given)
        settings.check_token_ids(self._config.vocabulary)
        if settings.stop and self.tokenizer is None:
            raise SettingError("this model has no tokenizer to find stop strings with: use stop_token_ids")
        settings.speculate = self._resolve(settings.speculate, settings.acceptance)
        return settings

    def _resolve(self, speculate: Speculate, acceptance: str) -> Speculate:
        """Checks that the drafter can do it, and gives a length where a name stands for one."""
        drafter = self._scheduler.models[1]
        if not self._drafter_name:
            if speculate not in (0, "auto"):
                raise SettingError(f"speculate={speculate!r} needs a drafter, but draft is None")
            return 0
        block = drafter.depth if isinstance(drafter, BlockModel) else None
        if speculate == "block" and not block:
            raise SettingError("speculate='block' needs a DFlash drafter: set draft to one, or give a length")
        if isinstance(speculate, AcceptanceHead):
            if drafter is None or block:
                raise SettingError("an AcceptanceHead needs the draft model that it was trained for as draft")
            if speculate._head.hidden != drafter.decoder.config.hidden:
                raise SettingError(
                    f"the head {speculate.path_or_hub_id} was trained for another draft model: its"
                    f" hidden_size is {speculate._head.hidden}, not {drafter.decoder.config.hidden}"
                )
        # Under the rejection rule, a draft's length must not depend on its tokens.
        if speculate == "block" or (speculate == "auto" and acceptance == "rejection"):
            return block or _REJECTION_CHAIN
        return speculate

    def _request(self, prompt: Any, settings: Settings) -> Request:
        ids = self._encoder.encode(prompt, settings.chat_template_kwargs, room=1)
        text = Detokenizer(self.tokenizer, ids, settings.skip_special_tokens)
        return Request(ids, settings, text, self._config.end_tokens, self.max_context)
