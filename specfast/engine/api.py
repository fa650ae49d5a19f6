"""The public entry point."""

import os
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Literal, overload

import torch

from specfast.engine.core import EngineCore
from specfast.results import Chunk, Result
from specfast.settings import Drafter, EngineArgs, Request
from specfast.text.prompts import Prompt


class Engine:
    """A model, its drafter and their cache. Requests from any number of threads run as one batch.

    Args:
        model: A hub id, a folder, a GGUF file or "owner/repo:Q4_K_M", or a LoRA adapter.
        draft: "auto" for the drafter that suits the model best, "lookup" for n-gram lookup, the hub id or
            folder of a draft model or a trained drafter, a `Drafter`, or None or "none" for no speculation.
        quantize: "int8" or "int4", applied while loading. None keeps the weights as stored.
        dtype: "bfloat16" or "float16" round the weights to that. "float32" keeps the cache and
            the draft model in full precision too. A GPU also computes in it.
        device: "cpu", "cuda", "cuda:1" or "mps".
        backend: "cpu" for the C++ kernels, "triton" for the GPU kernels, "reference" for eager PyTorch.
        max_context: The most tokens of prompt and output together. By default the model's own,
            or less where memory is short. YaRN and linear RoPE scaling allow more.
        cache_tokens: The size of the pool that all requests share; by default one full context,
            or more on a GPU with room.
        max_batch: The most requests that run at once. Others wait.
        prefix_cache: False keeps requests apart: none reuses another's cached prompt, or looks up its answer.
        cuda_graphs: False launches each GPU kernel from Python, which is slower.
        tensor_parallel: How many processes, started by torchrun, share the model. All make the same
            calls in the same order, from one thread, and get rank 0's results.
        threads: For the C++ kernels; by default one for each core that may be used.
        revision: A branch, tag or commit of the model on the hub.
        adapter: The folder or hub id of a LoRA adapter, which is merged into the model while loading.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        draft: str | os.PathLike[str] | Drafter | None = "auto",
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
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._core = core = EngineCore(EngineArgs(**arguments))
        self.backend_name: str = core.backend_name
        self.drafter_name: str | None = core.drafter_name
        self.max_context: int = core.max_context

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer as an object of transformers, or None. Its first use imports transformers."""
        return None if self._core.tokenizer is None else self._core.tokenizer.for_transformers

    @overload
    def generate(self, prompt: Prompt | Request, **settings: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt | Request], **settings: Any) -> list[Result]: ...
    def generate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        """Continues text, token ids or chat messages. A list of those gives a list of results.

        A `Request` has settings of its own. `progress=True` shows a bar. By default a chat's answer runs
        until it ends or the context is full, and other prompts get 256 tokens.
        `max_new_tokens=None` lifts that limit.

        The settings, with their defaults:
            max_new_tokens="auto", temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=None,
            repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, logit_bias=None,
            stop=(), stop_token_ids=(), ignore_eos=False, logprobs=None, skip_special_tokens=True,
            chat_template_kwargs=None, speculate="auto", acceptance="match", min_new_tokens=0,
            json_schema=None, regex=None, choices=None, grammar=None, tools=(), tool_choice="auto",
            parallel_tool_calls=True, prediction=None, cache_salt=None
        """
        result: Result | list[Result] = self._core.generate(prompt, **settings)
        return result

    def stream(self, prompt: Prompt | Request, **settings: Any) -> Generator[Chunk, None, None]:
        """Works like `generate` for one prompt, and yields each round's chunk. The last has the result."""
        return self._core.stream(prompt, **settings)

    @overload
    async def agenerate(self, prompt: Prompt | Request, **settings: Any) -> Result: ...
    @overload
    async def agenerate(self, prompt: Sequence[Prompt | Request], **settings: Any) -> list[Result]: ...
    async def agenerate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        """Works like `generate` without blocking the event loop. Cancelling it frees its requests."""
        return await self._core.agenerate(prompt, **settings)

    def astream(self, prompt: Prompt | Request, **settings: Any) -> AsyncGenerator[Chunk, None]:
        """Works like `stream` without blocking the event loop. Cancelling or closing it frees its request."""
        return self._core.astream(prompt, **settings)

    @overload
    def score(self, prompt: Prompt, *, cache_salt: str | None = None) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompt: Sequence[Prompt], *, cache_salt: str | None = None) -> list[list[float]]: ...
    def score(self, prompt: Any, *, cache_salt: str | None = None) -> list[float] | list[list[float]]:
        """Returns the log-probability of each token after the first. A list of prompts gives a list."""
        scores: list[float] | list[list[float]] = self._core.score(prompt, cache_salt)
        return scores

    def warmup(self, **settings: Any) -> None:
        """Compiles and captures every pass, and runs a few rounds with these settings."""
        self._core.warmup(**settings)

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        self._core.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
