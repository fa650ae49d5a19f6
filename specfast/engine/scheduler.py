"""Continuous batching: decides which requests hold slots and pages, and which rows each gets in a round."""

from collections import OrderedDict
from typing import NamedTuple

from specfast.engine.request import EngineRequest, ScoreRequest
from specfast.engine.throttle import GrammarThrottle
from specfast.planning.fixed import FixedRule
from specfast.runtime.kv_pool import pages_for
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Target

_PREFILL_CHUNK = 8  # Beside running requests, a prefill chunk has this many times the rows that are cheap.


class SchedulerOutput(NamedTuple):
    """What the scheduler has chosen for a round."""

    decodes: list[EngineRequest]  # The requests that get tokens.
    prefills: list[SequenceInput]
    prefill_rows: int  # The rows of `prefills`, and of the prompts among `decodes` that end in this round.
    draft_prefill: SequenceInput | None  # A chunk for the drafter to read, of a request that it lags behind.
    speculates: bool  # Whether any of the round's requests has a proposer.


class Scheduler:
    def __init__(self, target: Target) -> None:
        self._pool = target.pool
        self._sampler = target.sampler
        self._limits = target.batch  # The sizes of the forward batch bound the slots, rows and output rows.
        self._chunk = min(_PREFILL_CHUNK * target.backend.cheap_rows, target.batch.max_rows)
        self._rounds = 0
        self.throttle = GrammarThrottle()
        # Both are in the order of arrival, and every running request arrived before every waiting one.
        self.running: list[EngineRequest] = []
        self.waiting: OrderedDict[EngineRequest, None] = OrderedDict()

    def add(self, request: EngineRequest) -> None:
        self.waiting[request] = None

    def remove(self, request: EngineRequest) -> bool:
        """Frees all that a request holds. Returns False if it is neither running nor waiting."""
        if request in self.running:
            self._release(request)
            self.running.remove(request)
        elif request in self.waiting:
            del self.waiting[request]
        else:
            return False
        return True

    def admit(self) -> list[EngineRequest]:
        """Preempts and admits as pages and slots allow. Returns the requests that take part in the round."""
        while self.running and not self._fits(0):
            self._preempt_latest()
        while self.waiting and len(self.running) < self._limits.max_batch:
            request = next(iter(self.waiting))
            if not self._has_room_for(request):
                break
            taken = {other.req_index for other in self.running}
            request.req_index = min(set(range(self._limits.max_batch)) - taken)
            del self.waiting[request]
            self.running.append(request)
            self._match_prefix(request)
        retried = [request for request in self.running if request.runs_alone]
        return self.throttle.members(retried[:1] or self.running)

    def schedule_scoring(self, members: list[EngineRequest]) -> tuple[ScoreRequest, range] | None:
        """Returns the first prompt that is ready to be scored, and the positions for a pass of its own."""
        ready = [
            request for request in members if isinstance(request, ScoreRequest) and not request.num_uncomputed
        ]
        if not ready:
            return None
        rows = min(ready[0].num_unscored, self._limits.max_outputs)
        if len(members) > len(ready):
            rows = min(rows, self._chunk)
        return ready[0], range(ready[0].next_position, ready[0].next_position + rows)

    def schedule(self, members: list[EngineRequest]) -> SchedulerOutput:
        """Shares out the rows of the target's pass: first to decoding, and then to prefill."""
        self._rounds += 1
        ready = []
        draft_prefill = None
        for request in members:
            self._match_prefix(request)
            if chunk := self._draft_prefill(request):
                draft_prefill = draft_prefill or chunk
            else:
                ready.append(request)

        decodes = []
        free_outputs = self._limits.max_outputs
        # Drafts of a fixed size may not all fit. Whoever has waited longest goes first.
        for request in sorted(ready, key=lambda request: request.last_round):
            rows = request.rule.reserved_rows(request.max_draft)
            if rows <= free_outputs and not request.num_uncomputed and not isinstance(request, ScoreRequest):
                decodes.append(request)
                request.last_round = self._rounds
                free_outputs -= rows

        prefills = []
        free_rows = budget = self._chunk if decodes else self._limits.max_rows
        for request in ready:
            if not (rows := min(request.num_uncomputed, free_rows)):
                continue
            free_rows -= rows
            # The last chunk of a prompt gives the first token. After a preemption it gives none.
            if (
                free_rows
                and free_outputs
                and not request.has_output
                and not isinstance(request, ScoreRequest)
            ):
                decodes.append(request)
                free_outputs -= 1
                free_rows -= 1
            else:
                stop = request.block_table.num_computed + rows
                prefills.append(
                    SequenceInput(request.block_table, request.tokens, [], request.req_index, stop)
                )
        speculates = any(request.proposer for request in members)
        return SchedulerOutput(decodes, prefills, budget - free_rows, draft_prefill, speculates)

    def keep_accepted(self, request: EngineRequest, accepted: int) -> None:
        """Counts a round's accepted draft tokens as computed, and offers full pages to the prefix cache."""
        request.block_table.num_computed += accepted
        self._pool.cache_blocks(request.block_table, request.tokens)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_latest()

    def _preempt_latest(self) -> None:
        self._release(self.running[-1])
        request = self.running.pop()
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _release(self, request: EngineRequest) -> None:
        """Frees a request's pages and its slot. It can go on afterwards, by computing its cache again."""
        request.most_computed = max(request.most_computed, request.block_table.num_computed)
        self._pool.release(request.block_table)
        self._sampler.forget(request.req_index)
        if request.proposer:
            request.proposer.release()

    def _has_room_for(self, request: EngineRequest) -> bool:
        # Each running request keeps a page to grow by, or the new one would soon be preempted.
        pages = pages_for(len(request.tokens)) + len(self.running)
        return self._fits(pages) or self._fits(
            pages - self._pool.shared_pages(request.block_table.salt, request.tokens, request.next_position)
        )

    def _fits(self, pages: int) -> bool:
        """Says whether this many pages are free beside all that the running requests may need in a round."""
        spare = self._pool.size - pages - sum(pages_for(len(request.tokens)) for request in self.running)
        if spare >= 0:
            return True
        # A page that several share counts once. Finding those takes longer, so it is done only now.
        listed = sum(len(request.block_table.pages) for request in self.running)
        return spare + listed >= int(self._pool.held().sum())

    def _match_prefix(self, request: EngineRequest) -> None:
        """Takes the pages that the prefix cache has for the request's uncomputed tokens."""
        if request.num_uncomputed:
            table = request.block_table
            request.most_computed = max(request.most_computed, table.num_computed)
            self._pool.match_prefix(table, request.tokens, request.next_position)
            if not request.has_output:
                request.output.stats.cached_prompt_tokens += max(
                    table.num_computed - request.most_computed, 0
                )

    def _draft_prefill(self, request: EngineRequest) -> SequenceInput | None:
        """Returns a chunk that the drafter must read before the request can draft by a fixed rule.

        Under "auto" there is none, since the planner limits what the drafter reads.
        """
        if not (request.proposer and isinstance(request.rule, FixedRule) and request.max_draft):
            return None
        request.proposer.sync()
        return request.proposer.prefill_chunk(self._limits.max_rows)
