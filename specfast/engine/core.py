"""Assembles an engine from its layers. The public Engine, the server and the tools all stand on it."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing, nullcontext
from functools import partial
from typing import Any, cast, overload

import torch

from specfast.backends import select
from specfast.distributed import launch
from specfast.distributed.group import TensorParallelGroup
from specfast.drafters.acceptance_head import AcceptanceHead, check_head
from specfast.drafters.base import Speculator
from specfast.drafters.ngram import History
from specfast.engine.asynchronous import AsyncDriver
from specfast.engine.executor import DistributedExecutor, LocalExecutor, Worker
from specfast.engine.factory import RequestFactory
from specfast.engine.loop import EngineLoop
from specfast.engine.request import Request
from specfast.engine.scheduler import Scheduler
from specfast.engine.startup import plan_models
from specfast.errors import ConstraintError, ModelError, PromptError, SettingError, naming_prompt
from specfast.results import Chunk, Result
from specfast.runtime.request_state import CacheScope
from specfast.runtime.target import Target
from specfast.settings import EngineArgs, Settings, Speculate, choice
from specfast.settings import Request as PublicRequest
from specfast.text.prompts import Prompt, is_batch
from specfast.utils.logging import log
from specfast.utils.machine import capacity_errors
from specfast.utils.progress import with_progress

_REJECTION_CHAIN = 4  # Under rejection sampling, "auto" drafts chains of this length.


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


class EngineCore:
    """Has the methods of `Engine`, and beside them the parts that the public class keeps private."""

    def __init__(self, args: EngineArgs) -> None:
        ranks, worker = args.tensor_parallel, None
        device = select.pick_device(args.device, args.backend, ranks > 1)
        group = TensorParallelGroup(device) if 1 < ranks == launch.world_size() else None
        # Tensors made in inference mode could not be written outside it.
        with group.synchronized() if group else nullcontext(), capacity_errors(), torch.inference_mode(False):
            loader, drafter = plan_models(args, device, group)
            if group:
                group.before_close = loader.backend.close
            decoder, pool = loader.load_target(drafter.cache)
            if loader.is_driver:
                target = Target(decoder, pool)
                speculator = drafter.spec.load(target) if drafter.spec else None
                history = History() if drafter.name and args.prefix_cache else None
                self.loop = EngineLoop(Scheduler(target, speculator, history))
            else:
                worker = Worker(decoder, pool)
        self.executor = DistributedExecutor(group, worker) if group else LocalExecutor()
        self.config, self.backend_name, self.drafter_name = loader.config, loader.backend.name, drafter.name
        self._drivers: dict[int, AsyncDriver] = {}
        self.tokenizer = loader.tokenizer
        self.max_context, self._is_driver = drafter.cache.context, loader.is_driver
        self.factory = RequestFactory(self.tokenizer, self.config, self.max_context, drafter.name or "")
        self.encoder, self.vocabulary = self.factory.encoder, self.factory.vocabulary

    @property
    def target(self) -> Target:
        return self.loop.scheduler.target

    @property
    def speculator(self) -> Speculator | None:
        return self.loop.scheduler.speculator

    @overload
    def generate(self, prompt: Prompt | PublicRequest, **settings: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt | PublicRequest], **settings: Any) -> list[Result]: ...
    def generate(self, prompt: Any, progress: bool = False, **settings: Any) -> Result | list[Result]:
        def work() -> Result | list[Result]:
            results = self._run(self._makers(prompt, settings), progress)
            return results if is_batch(prompt) else results[0]

        choice("progress", progress, (True, False))
        return self.executor.call(work)

    def _makers(self, prompt: Any, settings: Mapping[str, Any]) -> list[Callable[[], Request]]:
        """Checks and encodes a prompt or a list of them, and returns what makes each one's request."""
        prompts, shared, makers = (
            prompt if is_batch(prompt) else [prompt],
            None,
            list[Callable[[], Request]](),
        )
        if not all(isinstance(each, PublicRequest) for each in prompts):
            shared = self.check_settings(settings)
        for index, each in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                if isinstance(each, PublicRequest):
                    each, own = each.prompt, self.check_settings({**settings, **each.settings})
                else:
                    own = cast(Settings, shared)
                makers.append(partial(self.factory.make, self.factory.encode(each, own), own))
        return makers

    def _run(self, makers: list[Callable[[], Request]], progress: bool) -> list[Result]:
        results: dict[int, Result | ConstraintError] = {}
        with closing(self.loop.as_completed(makers)) as outcomes:
            for index, outcome in with_progress(outcomes, len(makers)) if progress else outcomes:
                if not isinstance(outcome, Result | ConstraintError):
                    with naming_prompt(index, len(makers)):
                        raise outcome
                results[index] = outcome
        return _all_valid(results)

    def _single(self, prompt: Any, settings: Mapping[str, Any]) -> Request:
        if is_batch(prompt):
            raise PromptError("stream takes one prompt: call it once for each, or use generate")
        return self._makers(prompt, settings)[0]()

    def stream(self, prompt: Prompt | PublicRequest, **settings: Any) -> Generator[Chunk, None, None]:
        return self.executor.stream(lambda: self.loop.stream(self._single(prompt, settings)))

    @property
    def _driver(self) -> AsyncDriver:
        """A forked child needs one of its own, since it lacks its parent's threads."""
        return self._drivers.get(os.getpid()) or self._drivers.setdefault(os.getpid(), AsyncDriver(self.loop))

    async def astream(self, prompt: Prompt | PublicRequest, **settings: Any) -> AsyncGenerator[Chunk, None]:
        request = await asyncio.to_thread(self.executor.call, lambda: self._single(prompt, settings))
        async with aclosing(self._driver.chunks(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def agenerate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        makers = await asyncio.to_thread(self.executor.call, lambda: self._makers(prompt, settings))
        results: dict[int, Result | ConstraintError] = {}

        async def work() -> None:
            for index, make in left:
                with naming_prompt(index, len(makers)):
                    results[index] = await self._driver.outcome(await asyncio.to_thread(make))

        left, ahead = enumerate(makers), 2 * self.target.decoder.batch.max_batch
        tasks = [asyncio.create_task(work()) for _ in makers[:ahead]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return _all_valid(results) if is_batch(prompt) else _all_valid(results)[0]

    @overload
    def score(self, prompt: Prompt, cache_salt: str | None = None) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompt: Sequence[Prompt], cache_salt: str | None = None) -> list[list[float]]: ...
    def score(self, prompt: Any, cache_salt: str | None = None) -> list[float] | list[list[float]]:
        def work() -> list[float] | list[list[float]]:
            prompts = prompt if is_batch(prompt) else [prompt]
            scope = CacheScope.of(Settings(cache_salt=cache_salt).cache_salt)
            makers: list[Callable[[], Request]] = []
            for index, each in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    tokens = self.encoder.encode(each, {}, room=0)
                makers.append(partial(self.factory.make_scoring, tokens, 0, scope))
            results = self._run(makers, progress=False)
            scores = [[token.logprob for token in result.logprobs or ()] for result in results]
            return scores if is_batch(prompt) else scores[0]

        return self.executor.call(work)

    def warmup(self, **settings: Any) -> None:
        def work() -> None:
            makers = self._makers(
                [0], {**settings, "max_new_tokens": 8, "min_new_tokens": 0, "ignore_eos": True}
            )
            self.loop.warm_up()
            self._run(makers, progress=False)

        self.executor.call(work)

    def close(self) -> None:
        self.executor.close()
        if self._is_driver:  # The other ranks have no loop.
            self.loop.close()

    def __enter__(self) -> "EngineCore":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def sampling_defaults(self) -> dict[str, Any]:
        """Returns the sampling settings that the checkpoint recommends, if it samples, and logs them."""
        defaults = dict(self.config.sampling)
        try:
            Settings.of(defaults)
        except SettingError as error:
            raise ModelError(f"the checkpoint's generation config is malformed: {error}") from error
        if defaults:
            listed = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
            log.info("the checkpoint's defaults for sampling apply: %s", listed)
        return defaults

    def check_settings(self, given: Mapping[str, Any]) -> Settings:
        """Returns a request's settings, checked against this model and its drafter."""
        settings = Settings.of(given)
        settings.check_token_ids(self.config.vocabulary)
        if settings.stop and self.tokenizer is None:
            raise SettingError("this model has no tokenizer to find stop strings with: use stop_token_ids")
        settings.speculate = self._resolve(settings.speculate, settings.acceptance)
        return settings

    def _resolve(self, speculate: Speculate, acceptance: str) -> Speculate:
        """Checks that the drafter can draft in this way, and returns a length where a name stands for one."""
        speculator = self.speculator
        if not self.drafter_name:
            if speculate not in (0, "auto"):
                raise SettingError(f"speculate={speculate!r} needs a drafter, but draft is None")
            return 0
        block = speculator.block_size if speculator else 0
        if speculate == "block" and not block:
            raise SettingError("speculate='block' needs a block drafter: set draft to one, or give a length")
        if isinstance(speculate, AcceptanceHead):
            check_head(speculate, speculator.draft_model if speculator else None)
        # Under the rejection rule, a draft's length must not depend on its tokens.
        if speculate == "block" or (speculate == "auto" and acceptance == "rejection"):
            return block or _REJECTION_CHAIN
        return speculate
