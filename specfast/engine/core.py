"""Assembles an engine from its layers. The public Engine, the server and the tools all stand on it."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, overload

import torch

from specfast.backends import select
from specfast.distributed import launch
from specfast.distributed.group import TensorParallelGroup
from specfast.drafters.acceptance_head import AcceptanceHead, check_head
from specfast.drafters.base import Speculator
from specfast.drafters.ngram import History
from specfast.engine.executor import DistributedExecutor, LocalExecutor, Worker
from specfast.engine.loop import EngineLoop
from specfast.engine.request import Request
from specfast.engine.scheduler import Scheduler
from specfast.engine.startup import plan_models
from specfast.errors import PromptError, SettingError, naming_prompt
from specfast.results import Chunk, Result
from specfast.runtime.target import Target
from specfast.settings import EngineArgs, Settings, Speculate
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.prompts import Prompt, PromptEncoder, is_batch
from specfast.utils.machine import capacity_errors

_REJECTION_CHAIN = 4  # Under rejection sampling, "auto" drafts chains of this length.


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
        self.tokenizer: Any = loader.tokenizer
        self.max_context, self._is_driver = drafter.cache.context, loader.is_driver
        self.encoder = PromptEncoder(self.tokenizer, self.config.vocabulary, self.max_context)
        self.vocabulary = Vocabulary(self.tokenizer)
        own_end = None if self.tokenizer is None else self.tokenizer.eos_token_id
        self._end_tokens = self.config.end_tokens | (set() if own_end is None else {own_end})

    @property
    def target(self) -> Target:
        return self.loop.scheduler.target

    @property
    def speculator(self) -> Speculator | None:
        return self.loop.scheduler.speculator

    @overload
    def generate(self, prompt: Prompt, **settings: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **settings: Any) -> list[Result]: ...
    def generate(self, prompt: Any, **settings: Any) -> Result | list[Result]:
        def work() -> Result | list[Result]:
            checked = self.check_settings(settings)
            prompts = self.encode(prompt if is_batch(prompt) else [prompt], checked)
            results = self.loop.generate(prompts, partial(self.make_request, settings=checked))
            return results if is_batch(prompt) else results[0]

        return self.executor.call(work)

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[Chunk, None, None]:
        def start() -> Generator[Chunk, None, None]:
            if is_batch(prompt):
                raise PromptError("stream takes one prompt: call it once for each, or use generate")
            checked = self.check_settings(settings)
            return self.loop.stream(self.make_request(self.encode([prompt], checked)[0], checked))

        return self.executor.stream(start)

    def score(self, prompt: Prompt) -> list[float]:
        return self.executor.call(lambda: self.loop.score(self.encoder.encode(prompt, {}, room=0)))

    def warmup(self, **settings: Any) -> None:
        def work() -> None:
            checked = self.check_settings({**settings, "max_new_tokens": 8, "ignore_eos": True})
            self.loop.warm_up()
            self.loop.generate([[0]], partial(self.make_request, settings=checked))

        self.executor.call(work)

    def close(self) -> None:
        self.executor.close()
        if self._is_driver:  # The other ranks have no loop.
            self.loop.close()

    def __enter__(self) -> "EngineCore":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    def encode(self, prompts: Sequence[Any], settings: Settings) -> list[list[int]]:
        encoded = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                encoded.append(self.encoder.encode(prompt, settings.chat_template_kwargs, room=1))
        return encoded

    def make_request(self, ids: list[int], settings: Settings) -> Request:
        text = Detokenizer(self.vocabulary, ids, settings.skip_special_tokens)
        return Request(ids, settings, text, self._end_tokens, self.max_context, self.drafter_name or "")
