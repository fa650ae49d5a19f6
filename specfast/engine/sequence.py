"""Holds what the scheduler keeps for a request: its pages, its proposer and its rule for drafting."""

from collections.abc import Callable

from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import History, Lookup
from specfast.engine.request import Request
from specfast.planning.fixed import FixedRule
from specfast.planning.request_plan import RequestPlan
from specfast.results import Chunk
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import pages_for
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Target, Verified

Deliver = Callable[[Chunk | Exception], None]  # It gets a request's chunks, or the error that ended it.


class Sequence:
    def __init__(
        self,
        request: Request,
        deliver: Deliver,
        target: Target,
        speculator: Speculator | None,
        history: History | None,
    ) -> None:
        self.request, self.deliver, self._pool, self._sampler = request, deliver, target.pool, target.sampler
        speculate = request.settings.speculate
        speculator = None if speculate == 0 else speculator
        self.aux_runner = target.aux_runner if speculator else None
        # A drafter of hidden states keeps its cache under the same page numbers. A plain request does
        # not fill that cache, so the two kinds of request must not share pages.
        self.block_table = BlockTable(salt=request.scope.pages + (b"aux" if self.aux_runner else b""))
        self._proposer = speculator.proposer(request, self.block_table) if speculator else None
        self._history = None if request.scope.answers is None else history
        self._history_scope = request.scope.answers or b""
        self._lookup = lookup = Lookup(
            request.tokens, self._history, request.prediction, request.constraint, self._history_scope
        )
        self.rule: RequestPlan | FixedRule = (
            RequestPlan(lookup, self._proposer)
            if speculate == "auto"
            else FixedRule(speculate, lookup, self._proposer, speculator)
        )
        # For a guess that was not sampled, rejection sampling is the same as matching the target's draw.
        # A constraint drops drafts by what they are, which that rule does not allow.
        self.rejection = request.settings.acceptance == "rejection" and bool(
            speculator and speculator.samples and not request.constraint
        )
        self._always_drafts = bool(self._proposer) and speculate != "auto"
        self.ended = False  # The scheduler no longer has it.
        self.last_round = 0  # It last got tokens in this round.
        self._most_computed = 0  # Tokens that it recomputes after a preemption do not count as cached.

    @property
    def pages_needed(self) -> int:
        """The most pages that the next round could take, with those that it shares."""
        return pages_for(len(self.request.tokens))

    @property
    def shared_pages(self) -> int:
        """The pages that a waiting sequence would share with the running ones."""
        return self._pool.shared_pages(self.block_table.salt, self.request.tokens, self.request.next_position)

    @property
    def num_uncomputed(self) -> int:
        """The tokens that have to be prefilled before the request can get its next logits."""
        return self.request.next_position - self.block_table.num_computed

    def match_prefix(self) -> None:
        request, table = self.request, self.block_table
        if self.num_uncomputed:
            self._most_computed = max(self._most_computed, table.num_computed)
            self._pool.match_prefix(table, request.tokens, request.next_position)
            request.count_cached(max(table.num_computed - self._most_computed, 0))

    def sync(self) -> None:
        """Takes what the prefix caches have of the request's tokens. It is called at the start of a round."""
        self.match_prefix()
        if self._proposer and self._always_drafts and self.request.max_draft:
            self._proposer.sync()

    def draft_prefill(self, rows: int) -> SequenceInput | None:
        """Returns a chunk that the drafter must read before it can draft by a fixed rule.

        Under "auto" there is none, since the planner limits what the drafter reads.
        """
        fixed = self._always_drafts and self.request.max_draft
        return self._proposer.prefill_chunk(rows) if self._proposer and fixed else None

    def advance(self, draft: Draft | None, verified: Verified) -> None:
        """Takes a round's tokens, and keeps their cache entries."""
        looked_up = draft.guess if draft and (draft.match or not self._proposer) else ()
        self.request.take(verified, (self._lookup.source, looked_up))
        accepted, table = len(verified.tokens) - 1, self.block_table
        if draft and draft.proposer:
            draft.proposer.advance(verified.rankings)
        if draft and isinstance(self.rule, FixedRule):
            self.rule.advance(verified.drafted, accepted)
        table.num_computed += accepted
        self._pool.cache_blocks(table, self.request.tokens)

    def end(self) -> None:
        """Notes that the scheduler has let go of it, and keeps its answer for later lookups."""
        self.ended = True
        if self._history and self.request.has_output:
            self._history.add(self.request.tokens, len(self.request.prompt), self._history_scope)

    def release(self) -> None:
        """Frees its pages. It can go on afterwards, by computing its cache again."""
        self._most_computed = max(self._most_computed, self.block_table.num_computed)
        self._pool.release(self.block_table)
        self._sampler.forget(self.request.req_index)
        if self._proposer:
            self._proposer.release()
