"""A request on its way through the models."""

from collections.abc import Callable

from specfast.cache import Holding, pages_for
from specfast.drafters.model import ModelDrafter
from specfast.loading import Drafting
from specfast.planning.fixed import FixedRule
from specfast.planning.outlook import Experience, Outlook
from specfast.request import Request
from specfast.results import Chunk
from specfast.runner import Feed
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
        self._reached = 0  # the most tokens that its cache has had

    @property
    def claim(self) -> int:
        """The most pages that its next round could take, in the target's pool and in the drafter's."""
        return pages_for(len(self.request.tokens))

    def behind(self) -> int:
        """The tokens before the last that the cache lacks, once it has taken over what it can."""
        request, holding = self.request, self.holding
        self._reached = max(self._reached, holding.length)
        self._pool.adopt(holding, request.tokens, len(request.tokens) - 1)
        request.count_cached(max(holding.length - self._reached, 0))
        return len(request.tokens) - 1 - holding.length

    def drafters_chunk(self, rows: int) -> Feed | None:
        """Under a fixed rule a draft model has to read the whole prompt. The planner bounds that itself."""
        if isinstance(self.rule, FixedRule) and isinstance(self._drafter, ModelDrafter) and self.request.room:
            return self._drafter.read_ahead(rows)
        return None

    def release(self) -> None:
        """It can go on afterwards, by computing its cache again."""
        self._reached = max(self._reached, self.holding.length)
        self._pool.release(self.holding)
        if self._drafter:
            self._drafter.release()
