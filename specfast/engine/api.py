"""The public entry point."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Literal, TypeVar, cast, overload

import torch

from specfast.engine.asynchronous import AsyncBridge
from specfast.engine.factory import RequestFactory
from specfast.engine.loop import EngineLoop
from specfast.engine.request import EngineRequest
from specfast.engine.startup import load_models
from specfast.errors import ConstraintError, PromptError, naming_prompt
from specfast.results import Chunk, Result
from specfast.runtime.request_state import CacheScope
from specfast.settings import Drafter, EngineArgs, Request, Settings, choice
from specfast.text.prompts import Prompt, is_batch
from specfast.utils.foreign_names import SETTINGS, check_keywords, with_checked_keywords
from specfast.utils.progress import with_progress

_Maker = Callable[[], EngineRequest]  # Makes the request for a prompt that has been checked and tokenized.
_Self = TypeVar("_Self", bound="Engine")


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
        max_batch: The most requests that run at once. Others wait. By default 8, or up to 256 on a GPU
            with room.
        prefix_cache: False keeps requests apart: none reuses another's cached prompt, or looks up its answer.
        cuda_graphs: False launches each GPU kernel from Python, which is slower.
        tensor_parallel: How many processes, started by torchrun, share the model. All make the same
            calls in the same order, from one thread, and get rank 0's results.
        threads: For the C++ kernels; by default one for each core that may be used.
        revision: A branch, tag or commit of the model on the hub.
        adapter: The folder or hub id of a LoRA adapter, which is merged into the model while loading.
    """

    @with_checked_keywords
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
        max_batch: int | None = None,
        prefix_cache: bool = True,
        cuda_graphs: bool = True,
        tensor_parallel: int = 1,
        threads: int | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._start(EngineArgs(**arguments))

    def _start(self, args: EngineArgs) -> None:
        loader, drafter, stepper, self._executor = load_models(args)
        self.backend_name: str = loader.backend.name
        self.drafter_name: str | None = drafter.name
        self.max_context: int = drafter.cache.context
        self.max_batch: int = drafter.cache.max_batch
        self._factory = RequestFactory(loader.tokenizer, loader.config, self.max_context, drafter.name or "")
        self._is_driver = stepper is not None
        if stepper:  # The other ranks have no loop. The executor never has them do a call's work.
            self._loop = EngineLoop(stepper)

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer as an object of transformers, or None. Its first use imports transformers."""
        tokenizer = self._factory.tokenizer
        return None if tokenizer is None else tokenizer.for_transformers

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
            parallel_tool_calls=True, prediction=None, cache_salt=None, reasoning_budget=None
        """
        progress = settings.pop("progress", False)
        choice("progress", progress, (True, False))
        results = self._executor.call(lambda: self._run(self._makers(prompt, settings), progress))
        return results if is_batch(prompt) else results[0]

    def stream(self, prompt: Prompt | Request, **settings: Any) -> Generator[Chunk, None, None]:
        """Works like `generate` for one prompt, and yields each round's chunk. The last has the result."""
        return self._executor.stream(lambda: self._loop.stream(self._one_request(prompt, settings)))

    @overload
    async def agenerate(self, prompt: Prompt | Request, **settings: Any) -> Result: ...
    @overload
    async def agenerate(self, prompt: Sequence[Prompt | Request], **settings: Any) -> list[Result]: ...
    async def agenerate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        """Works like `generate` without blocking the event loop. Cancelling it frees its requests."""
        makers = await asyncio.to_thread(self._executor.call, lambda: self._makers(prompt, settings))
        unmade = enumerate(makers)
        outcomes: dict[int, Result | ConstraintError] = {}

        async def run_one_by_one() -> None:
            for index, make in unmade:
                with naming_prompt(index, len(makers)):
                    outcomes[index] = await self._async_outcome(await asyncio.to_thread(make))

        tasks = [asyncio.create_task(run_one_by_one()) for _ in makers[: self._loop.window]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return _all_valid(outcomes) if is_batch(prompt) else _all_valid(outcomes)[0]

    async def astream(self, prompt: Prompt | Request, **settings: Any) -> AsyncGenerator[Chunk, None]:
        """Works like `stream` without blocking the event loop. Cancelling or closing it frees its request."""
        request = await asyncio.to_thread(self._executor.call, lambda: self._one_request(prompt, settings))
        async with aclosing(self._async_chunks(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        *,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[float]: ...
    @overload
    def score(
        self,
        prompt: Sequence[Prompt],
        *,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[list[float]]: ...
    @with_checked_keywords
    def score(
        self,
        prompt: Any,
        *,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[float] | list[list[float]]:
        """Returns the log-probability of each token after the first. A list of prompts gives a list.

        A chat is rendered as `generate` renders it with the same settings. If it ends with the
        assistant's message, it gets no generation prompt.
        """

        def work() -> list[list[float]]:
            prompts = prompt if is_batch(prompt) else [prompt]
            settings = self._check_settings(
                {"cache_salt": cache_salt, "chat_template_kwargs": chat_template_kwargs, "tools": tools}
            )
            scope = CacheScope.of(settings.cache_salt)
            makers: list[_Maker] = []
            for index, item in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    tokens = self._factory.encode(item, settings, room=0)
                makers.append(partial(self._factory.make_scoring, tokens, 0, scope))
            return [[token.logprob for token in result.logprobs or ()] for result in self._run(makers)]

        scores = self._executor.call(work)
        return scores if is_batch(prompt) else scores[0]

    def warmup(self, **settings: Any) -> None:
        """Runs every pass once, and a few rounds with these settings, ahead of a timing."""

        def work() -> None:
            makers = self._makers(
                [0], {**settings, "max_new_tokens": 8, "min_new_tokens": 0, "ignore_eos": True}
            )
            self._loop.warm_up()
            self._run(makers)

        self._executor.call(work)

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        self._executor.close()
        if self._is_driver:
            self._loop.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_settings(self, given: Mapping[str, Any]) -> Settings:
        check_keywords(given, SETTINGS)
        return self._factory.check_settings(given, self._loop.stepper.speculator)

    def _makers(self, prompt: Any, given: Mapping[str, Any]) -> list[_Maker]:
        """Checks and tokenizes a prompt or a list of them, so that a bad one fails before any has run."""
        prompts = prompt if is_batch(prompt) else [prompt]
        if not all(isinstance(item, Request) for item in prompts):
            shared = self._check_settings(given)
        makers: list[_Maker] = []
        for index, item in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                settings = (
                    self._check_settings({**given, **item.settings}) if isinstance(item, Request) else shared
                )
                tokens = self._factory.encode(item.prompt if isinstance(item, Request) else item, settings)
            makers.append(partial(self._factory.make, tokens, settings))
        return makers

    def _one_request(self, prompt: Any, given: Mapping[str, Any]) -> EngineRequest:
        if is_batch(prompt):
            raise PromptError("stream takes one prompt: call it once for each, or use generate")
        return self._makers(prompt, given)[0]()

    def _run(self, makers: list[_Maker], progress: bool = False) -> list[Result]:
        outcomes: dict[int, Result | ConstraintError] = {}
        with closing(self._loop.as_completed(makers)) as completed:
            for index, outcome in with_progress(completed, len(makers)) if progress else completed:
                if not isinstance(outcome, Result | ConstraintError):
                    with naming_prompt(index, len(makers)):
                        raise outcome
                outcomes[index] = outcome
        return _all_valid(outcomes)

    async def _async_chunks(self, request: EngineRequest) -> AsyncGenerator[Chunk, None]:
        bridge = AsyncBridge(self._loop)
        try:
            bridge.submit([request])
            self._loop.run_in_background(request)
            async for _, chunk in bridge.chunks([request]):
                yield chunk
        finally:
            self._loop.cancel(request)

    async def _async_outcome(self, request: EngineRequest) -> Result | ConstraintError:
        """Returns the result, or the error that carries it if it is invalid."""
        try:
            (result,) = [chunk.result async for chunk in self._async_chunks(request) if chunk.result]
        except ConstraintError as error:
            return error
        return result


def _all_valid(outcomes: Mapping[int, Result | ConstraintError]) -> list[Result]:
    """Returns the results in their order, or raises the first invalid one with all the others attached."""
    in_order = [outcomes[index] for index in range(len(outcomes))]
    for index, outcome in enumerate(in_order):
        if isinstance(outcome, ConstraintError):
            error = ConstraintError(str(outcome), outcome.result)
            error.results = in_order
            with naming_prompt(index, len(in_order)):
                raise error
    return cast(list[Result], in_order)
