"""A request on its way through the models."""

from collections.abc import Callable

from specfast.cache import Holding, pages_for
from specfast.loading import Drafting
from specfast.planning.fixed import FixedRule
from specfast.planning.outlook import Experience, Outlook
from specfast.request import Request
from specfast.results import Chunk
from specfast.target import Target

Deliver = Callable[[Chunk | Exception], None]  # gets a request's chunks, or the error that ended it


class Sequence:
    def __init__(
        self,
        request: Request,
        deliver: Deliver,
        target: Target,
        model: Drafting | None,
        experience: Experience,
    ) -> None:
        self.request, self.deliver, self._pool = request, deliver, target.pool
        speculate = request.settings.speculate
        model = None if speculate == 0 else model
        self.verifier = model.verifier if model else None  # a pass that also stores the drafter's context
        self.holding = Holding(kind=b"with features" if self.verifier else b"")
        self._drafter = model.drafter(request, self.holding) if model else None
        self.rule: Outlook | FixedRule = (
            Outlook(experience, request.tokens, self._drafter)
            if speculate == "auto"
            else FixedRule(speculate, request.tokens, self._drafter)
        )
        # A lookup is certain of its guess, and against that the two rules are the same rule.
        self.rejection = request.settings.acceptance == "rejection" and model is not None
        self.last_turn = 0

    @property
    def claim(self) -> int:
        """The most pages that its next round could take, in the target's pool and in the drafter's."""
        return pages_for(len(self.request.tokens))

    def behind(self) -> int:
        """The tokens before the last that the cache lacks, once it has taken over what it can."""
        request = self.request
        request.count_cached(self._pool.adopt(self.holding, request.tokens, len(request.tokens) - 1))
        return len(request.tokens) - 1 - self.holding.length

    def release(self) -> None:
        """It can go on afterwards, by computing its cache again."""
        self._pool.release(self.holding)
        if self._drafter:
            self._drafter.release()
