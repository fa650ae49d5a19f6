"""Runs requests round by round. They take turns on the models, from any number of threads."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from specfast.cache import Holding
from specfast.errors import SpecfastError
from specfast.loading import Drafting
from specfast.planning.fixed import FixedRule
from specfast.planning.planner import Experience, Planner
from specfast.request import Request
from specfast.results import Chunk, Result
from specfast.target import Target


class _Sequence:
    """A request on its way through the models."""

    def __init__(
        self, request: Request, target: Target, model: Drafting | None, experience: Experience
    ) -> None:
        self._request, self._target, self._holding = request, target, Holding()
        speculate = request.settings.speculate
        model = None if speculate == 0 else model
        self._drafter = model.drafter(request, self._holding) if model else None
        self._runner = (model and model.verifier) or target.runner
        self._rule: Planner | FixedRule = (
            Planner(experience, request.tokens, self._drafter)
            if speculate == "auto"
            else FixedRule(speculate, request.tokens, self._drafter)
        )
        # A lookup is certain of its guess, and against that the two rules are the same rule.
        self._rejection = request.settings.acceptance == "rejection" and model is not None

    def round(self) -> Chunk:
        """Draft, verify, keep what was accepted. Plain decoding is a round with an empty draft."""
        request = self._request
        self._target.prepare_sampler(request, self._rejection)
        draft = self._rule.draft(request.room)
        gains = self._target.verify(request, self._runner, self._holding, draft)
        chunk = request.extend(gains, drafted=len(draft.parents))
        self._rule.advance(draft, sum(chunk.from_draft), self._runner.last_rows)
        return chunk

    def release(self) -> None:
        self._target.pool.release(self._holding)
        if self._drafter:
            self._drafter.close()


class Scheduler:
    def __init__(self, target: Target, draft: Drafting | None) -> None:
        self._models: tuple[Target, Drafting | None] | None = target, draft
        share = (draft or target).decoder.weights.bytes_per_pass / target.decoder.weights.bytes_per_pass
        self._experience = Experience(target.decoder.backend.cheap_rows, share, draft.depth if draft else 1)
        self._lock = threading.Lock()
        self._open: dict[Request, _Sequence] = {}
        self._ended: deque[Request] = deque()

    @property
    def models(self) -> tuple[Target, Drafting | None]:
        models = self._models
        if models is None:
            raise SpecfastError("this engine is closed: make a new one")
        return models

    def generate(self, request: Request) -> Result:
        """Keeps its turn to the end, so that threads do not take pages from each other."""
        request.start_clock()
        with self._turn():
            try:
                while not (result := self._round(request).result):
                    pass
                return result
            finally:
                self._ended.append(request)

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        """Takes a turn for each round, so that a stream that nobody reads holds nobody up."""
        try:
            while True:
                request.start_clock()
                with self._turn():
                    chunk = self._round(request)
                if chunk.result:
                    break
                yield chunk
        finally:
            self._ended.append(request)
            self._release_ended()
        yield chunk

    def score(self, tokens: list[int]) -> list[float]:
        with self._turn():
            return self.models[0].score(tokens)

    def warm_up(self) -> None:
        with self._turn():
            target, draft = self.models
            target.warm_up()
            if draft:
                draft.warm_up()

    def close(self) -> None:
        with self._turn():
            self._ended.extend(self._open)
            self._models = None

    def _round(self, request: Request) -> Chunk:
        models = self.models
        if request not in self._open:
            self._open[request] = _Sequence(request, *models, self._experience)
        return self._open[request].round()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._release_ended()

    def _release_ended(self) -> None:
        """Never waits: the garbage collector can end a stream in the middle of another's turn,
        even on the same thread. Whoever has the turn then does this on leaving it."""
        while self._ended and self._lock.acquire(blocking=False):
            try:
                while self._ended:
                    if sequence := self._open.pop(self._ended.popleft(), None):
                        sequence.release()
            finally:
                self._lock.release()
