"""Continuous batching: decides which requests hold slots and pages, and which rows each gets in a round.

Admission is first come, first served, as far as pages allow. The request admitted last is preempted first,
and recomputed later. Decoding gets its rows first. Chunked prefill gets the rest, shortest remainder first.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from specfast.backends.state import ForwardBatch
from specfast.engine.request import EngineRequest, ScoreRequest
from specfast.engine.throttle import GrammarThrottle
from specfast.planning.fixed import FixedRule
from specfast.runtime.kv_pool import KVPool, pages_for
from specfast.runtime.model_runner import SequenceInput

_Work = TypeVar("_Work")

_PREFILL_CHUNK = 8  # Beside running requests, a prefill chunk has this many times the rows that are cheap.
_FCFS_PERIOD = 4  # One round in this many serves the oldest prompt first, so that no long prompt starves.


class SchedulerConfig(NamedTuple):
    max_batch: int  # The most running requests.
    max_rows: int  # The token budget of a pass.
    max_outputs: int  # The most rows of a pass that get logits.
    prefill_chunk: int  # The budget for prefill in a round in which other requests decode.

    @classmethod
    def of(cls, batch: ForwardBatch, cheap_rows: int) -> "SchedulerConfig":
        prefill_chunk = min(_PREFILL_CHUNK * cheap_rows, batch.max_rows)
        return cls(batch.max_batch, batch.max_rows, batch.max_outputs, prefill_chunk)


class SchedulerOutput(NamedTuple):
    """What the scheduler has chosen for a round."""

    decodes: list[EngineRequest]  # The requests that get tokens.
    prefills: list[SequenceInput]
    prefill_rows: int  # The rows of `prefills`, and of the prompts among `decodes` that end in this round.
    draft_prefill: SequenceInput | None  # A chunk for the drafter to read, of a request that it lags behind.
    speculates: bool  # Whether any of the round's requests has a proposer.


class Scheduler:
    def __init__(self, config: SchedulerConfig, pool: KVPool, on_release: Callable[[int], None]) -> None:
        """`on_release` is called with the slot of each request that ends or is preempted."""
        self._config = config
        self._pool = pool
        self._on_release = on_release
        self._rounds = 0
        self.throttle = GrammarThrottle()
        self.running: list[EngineRequest] = []  # In the order of admission.
        self.waiting: OrderedDict[EngineRequest, None] = OrderedDict()  # Preempted requests come first.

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
        """Preempts and admits as pages and slots allow. Returns the batch: the requests of this round."""
        self._rounds += 1
        while self.running and not self._has_free_pages(0):
            self._preempt_latest()
        while len(self.running) < self._config.max_batch and (request := self._next_to_admit()):
            taken = {other.req_index for other in self.running}
            request.req_index = min(set(range(self._config.max_batch)) - taken)
            del self.waiting[request]
            self.running.append(request)
            self._match_prefix(request)
        retried = [request for request in self.running if request.runs_alone]
        return self.throttle.members(retried[:1] or self.running)

    def schedule_scoring(self, batch: list[EngineRequest]) -> tuple[ScoreRequest, range] | None:
        """Returns a prompt that is ready to be scored, and the positions for a pass of its own."""
        ready = [
            request for request in batch if isinstance(request, ScoreRequest) and not request.num_uncomputed
        ]
        if not ready:
            return None
        request = self._by_priority(ready, lambda request: request.num_unscored)[0]
        rows = min(request.num_unscored, self._config.max_outputs)
        if len(batch) > len(ready):  # The other requests wait for this pass.
            rows = min(rows, self._config.prefill_chunk)
        return request, range(request.next_position, request.next_position + rows)

    def schedule(self, batch: list[EngineRequest]) -> SchedulerOutput:
        """Shares out the rows of the target's pass: first to decoding, and then to prefill."""
        for request in batch:
            self._match_prefix(request)
        lagging = {request: chunk for request in batch if (chunk := self._draft_prefill(request))}
        ready = [request for request in batch if request not in lagging]
        decodes, outputs_left = self._schedule_decodes(ready)
        token_budget = self._config.prefill_chunk if decodes else self._config.max_rows
        last_chunks, prefills, prefill_rows = self._schedule_prefills(ready, token_budget, outputs_left)
        draft_prefills = self._by_priority(lagging.values(), _unread_tokens)
        return SchedulerOutput(
            decodes + last_chunks,
            prefills,
            prefill_rows,
            draft_prefill=draft_prefills[0] if draft_prefills else None,
            speculates=any(request.proposer for request in batch),
        )

    def keep_accepted(self, request: EngineRequest, accepted: int) -> None:
        """Counts a round's accepted draft tokens as computed, and offers full pages to the prefix cache."""
        # If the new token's row is already launched, its page is not cached yet: that token may end the text.
        launched_ahead = request.token_in_flight
        request.block_table.num_computed += accepted
        if not launched_ahead:
            self._pool.cache_blocks(request.block_table, request.tokens)

    def has_spare_rows(self, batch: list[EngineRequest]) -> bool:
        """Says whether the batch's next round could have room for a drafted token."""
        prefill_rows = min(sum(request.num_uncomputed for request in batch), self._config.prefill_chunk)
        return len(batch) + prefill_rows < self._config.max_outputs

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_latest()

    def _next_to_admit(self) -> EngineRequest | None:
        """Returns the first waiting request if its pages fit, or else a short one that may overtake it.

        That one must be shorter than what a running request has left to prefill. This bound only falls,
        so the first request is not overtaken for ever.
        """
        longest_prefill = max((request.num_uncomputed for request in self.running), default=0)
        for place, request in enumerate(self.waiting):
            if (place == 0 or len(request.tokens) < longest_prefill) and self._can_allocate(request):
                return request
        return None

    def _schedule_decodes(self, ready: list[EngineRequest]) -> tuple[list[EngineRequest], int]:
        """Returns the prefilled requests that decode in this round, and the output rows that they leave."""
        decodes = []
        outputs_left = self._config.max_outputs
        # Drafts of a fixed size may not all fit. Whoever has waited longest goes first.
        for request in sorted(ready, key=lambda request: request.last_round):
            if request.num_uncomputed or request.last_token_in_flight or isinstance(request, ScoreRequest):
                continue
            rows = request.rule.reserved_rows(request.max_draft)
            if rows <= outputs_left:
                decodes.append(request)
                request.last_round = self._rounds
                outputs_left -= rows
        return decodes, outputs_left

    def _schedule_prefills(
        self, ready: list[EngineRequest], token_budget: int, outputs_left: int
    ) -> tuple[list[EngineRequest], list[SequenceInput], int]:
        """Returns the requests whose prompts end in this round, the chunks of others, and the rows of both.

        A prompt that ends takes one more row, whose logits give its first token.
        """
        last_chunks: list[EngineRequest] = []
        chunks = []
        scheduled = 0
        for request in self._by_priority(ready, lambda request: request.num_uncomputed):
            rows = min(request.num_uncomputed, token_budget - scheduled)
            if not rows:
                continue
            scheduled += rows
            # A request that is recomputed after a preemption already has its first token.
            needs_first_token = not request.has_output and not isinstance(request, ScoreRequest)
            if needs_first_token and scheduled < token_budget and len(last_chunks) < outputs_left:
                last_chunks.append(request)
                scheduled += 1
            else:
                table = request.block_table
                stop = table.num_computed + rows
                chunks.append(SequenceInput(table, request.tokens, [], request.req_index, stop))
        return last_chunks, chunks, scheduled

    def _by_priority(self, work: Iterable[_Work], rows_left: Callable[[_Work], int]) -> list[_Work]:
        """Takes work in the order of admission, and returns it in the order in which it gets rows."""
        return sorted(work, key=rows_left) if self._rounds % _FCFS_PERIOD else list(work)

    def _preempt_latest(self) -> None:
        self._release(self.running[-1])
        request = self.running.pop()
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _release(self, request: EngineRequest) -> None:
        """Frees a request's pages and its slot. It can go on afterwards, by computing its cache again."""
        request.most_computed = max(request.most_computed, request.block_table.num_computed)
        self._pool.release(request.block_table)
        self._on_release(request.req_index)
        if request.proposer:
            request.proposer.release()

    def _can_allocate(self, request: EngineRequest) -> bool:
        # Each running request keeps a page to grow by, or the new one would soon be preempted.
        pages = pages_for(len(request.tokens)) + len(self.running)
        if self._has_free_pages(pages):
            return True
        shared = self._pool.shared_pages(request.block_table.salt, request.tokens, request.next_position)
        return self._has_free_pages(pages - shared)

    def _has_free_pages(self, pages: int) -> bool:
        """Says whether this many pages are free beside all that the running requests may need in a round."""
        spare = self._pool.size - pages - sum(pages_for(len(request.tokens)) for request in self.running)
        if spare >= 0:
            return True
        # A page that several share counts once. Finding those takes longer, so it is done only now.
        listed = sum(len(request.block_table.pages) for request in self.running)
        return spare + listed >= int(self._pool.held().sum())

    def _match_prefix(self, request: EngineRequest) -> None:
        """Takes the pages that the prefix cache has for the request's uncomputed tokens."""
        if not request.num_uncomputed:
            return
        table = request.block_table
        request.most_computed = max(request.most_computed, table.num_computed)
        self._pool.match_prefix(table, request.tokens, request.next_position)
        if not request.has_output:
            request.output.stats.cached_prompt_tokens += max(table.num_computed - request.most_computed, 0)

    def _draft_prefill(self, request: EngineRequest) -> SequenceInput | None:
        """Returns a chunk that the drafter must read before the request can draft by a fixed rule.

        Under "auto" there is none, since the planner limits what the drafter reads.
        """
        if not (request.proposer and isinstance(request.rule, FixedRule) and request.max_draft):
            return None
        request.proposer.sync()
        return request.proposer.prefill_chunk(self._config.max_rows)


def _unread_tokens(chunk: SequenceInput) -> int:
    return len(chunk.tokens) - chunk.block_table.num_computed
