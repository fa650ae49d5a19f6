"""Continuous batching: decides which requests run, and runs one round for all of them.

A scheduler serves one thread at a time, which the engine loop sees to.
"""

from collections import OrderedDict
from collections.abc import Iterator

from specfast.drafters.base import Speculator, batched, run_drafting
from specfast.engine.request import Request
from specfast.engine.sequence import Deliver, Sequence
from specfast.errors import SpecfastError
from specfast.planning.fixed import FixedRule
from specfast.planning.planner import Planner
from specfast.planning.request_plan import RequestPlan
from specfast.planning.stats import PlannerStats
from specfast.runtime.kv_pool import pages_for
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import SampledToken, Target
from specfast.runtime.tree import Draft
from specfast.utils.logging import log
from specfast.utils.machine import as_capacity_error

RETRY_WARNING = "a round failed with %s: trying its requests one by one"
_PREFILL_CHUNK = 8  # Beside running requests, a prefill chunk has this many times the rows that are cheap.


class Scheduler:
    def __init__(self, target: Target, speculator: Speculator | None) -> None:
        self.target, self.speculator = target, speculator
        backend, self._batch = target.decoder.backend, target.decoder.batch
        self._stats = PlannerStats(speculator, backend.cheap_rows, target.decoder.weights.bytes_per_pass)
        self._chunk = min(_PREFILL_CHUNK * backend.cheap_rows, self._batch.max_rows)
        # Every running sequence arrived before every waiting one.
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Request, Sequence] = OrderedDict()
        # These were in a round that failed, and run alone until they gain a token.
        self._retrying: list[Sequence] = []
        self._rounds = 0

    def add(self, request: Request, deliver: Deliver) -> None:
        self.waiting[request] = Sequence(request, deliver, self.target, self._stats)

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)  # A waiting sequence holds no pages.
        for queue in (self.running, self._retrying):
            for sequence in [each for each in queue if each.request is request]:
                sequence.release()
                queue.remove(sequence)

    def fail_all(self, error: Exception) -> None:
        for sequence in (*self.running, *self.waiting.values()):
            self._fail(sequence, error)

    def score(self, tokens: list[int]) -> list[float]:
        self._preempt_for(pages_for(len(tokens)))
        return self.target.score(tokens)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.remove(sequence.request)
        sequence.deliver(as_capacity_error(error))

    @property
    def _free_pages(self) -> int:
        return self.target.pool.size - sum(each.pages_needed for each in self.running)

    def _preempt_for(self, pages: int) -> None:
        """Preempts the latest arrivals until this many pages are free."""
        while self._free_pages < pages:
            (latest := self.running[-1]).release()
            self.waiting[latest.request] = self.running.pop()
            self.waiting.move_to_end(latest.request, last=False)

    def _admit(self) -> None:
        self._preempt_for(0)
        free, running, waiting, slots = self._free_pages, self.running, self.waiting, self._batch.max_batch
        # Each running request keeps a page to grow by, or the new one would soon be preempted.
        while waiting and len(running) < slots:
            first = next(iter(waiting.values()))
            if first.pages_needed + len(running) > free:
                break
            taken = {each.request.req_index for each in running}
            first.request.req_index = min(set(range(slots)) - taken)
            free -= first.pages_needed
            running.append(waiting.pop(first.request))

    def step(self) -> None:
        """Runs a round: it drafts, verifies and keeps what was accepted. Plain decoding drafts nothing."""
        self._admit()
        members = [each for each in self._retrying if each in self.running][:1] or list(self.running)
        try:
            self._round(members)
        except BaseException as error:
            self._preempt_for(self.target.pool.size)  # No request's cache can be trusted any more.
            group = self.target.decoder.group
            if not isinstance(error, Exception) or (group and group.mid_pass):  # The ranks are out of sync.
                raise
            if len(members) == 1:
                self._fail(members[0], error)
            else:
                log.warning(RETRY_WARNING, type(error).__name__)
                self._retrying = members

    def _round(self, members: list[Sequence]) -> None:
        for each in members:
            each.sync()
        decodes, prefills, prefill_rows = self._schedule(self._prefill_drafter(members))
        fixed = {each: each.rule for each in decodes if isinstance(each.rule, FixedRule)}
        planned = {each: each.rule for each in decodes if isinstance(each.rule, RequestPlan)}
        others = prefill_rows + sum(
            rule.reserved_rows(each.request.max_draft) for each, rule in fixed.items()
        )
        spare = max(self._batch.max_outputs - others - len(planned), 0)
        planner = Planner(
            self._stats, {plan: each.request.max_draft for each, plan in planned.items()}, others, spare
        )
        for each in decodes:
            self.target.sampler.prepare(each.request, each.rejection)

        by_rule = batched([rule.draft(each.request.max_draft) for each, rule in fixed.items()])
        from_rules, from_planner = run_drafting(batched([by_rule, planner.drafts()]), self.speculator)
        drafts = dict(zip((*fixed, *planned), (*from_rules, *from_planner), strict=True))
        runner = next(filter(None, (each.aux_runner for each in members)), self.target.runner)
        with planner.verifying(lambda: 0 if prefill_rows else runner.last_rows):
            inputs = [(each.request, each.block_table, draft) for each, draft in drafts.items()]
            sampled = self.target.verify(runner, inputs, prefills)
        for (each, draft), own in zip(drafts.items(), sampled, strict=True):
            self._extend(each, draft, own)

    def _prefill_drafter(self, members: list[Sequence]) -> list[Sequence]:
        """Has the drafter read one chunk for a request that it lags behind, and returns the ready ones."""
        chunks = {each: chunk for each in members if (chunk := each.draft_prefill(self._batch.max_rows))}
        if self.speculator and chunks:
            self.speculator.run([next(iter(chunks.values()))])
        return [each for each in members if each not in chunks]

    def _schedule(self, members: list[Sequence]) -> tuple[list[Sequence], list[SequenceInput], int]:
        """Returns the sequences that get tokens, the prefill chunks, and the rows of all prefills."""
        self._rounds += 1
        decodes, outputs, prefills = [], self._batch.max_outputs, []
        # Drafts of a fixed size may not all fit. Whoever has waited longest goes first.
        for each in sorted(
            (each for each in members if not each.num_uncomputed), key=lambda each: each.last_round
        ):
            if (rows := each.rule.reserved_rows(each.request.max_draft)) <= outputs:
                decodes.append(each)
                each.last_round, outputs = self._rounds, outputs - rows
        left = budget = self._chunk if decodes else self._batch.max_rows
        for each in members:
            if left and (rows := min(each.num_uncomputed, left)):
                request, table, left = each.request, each.block_table, left - rows
                # The last chunk of a prompt gives the first token. After a preemption it gives none.
                if left and outputs and not request.has_output:
                    decodes.append(each)
                    outputs, left = outputs - 1, left - 1
                else:
                    prefills.append(
                        SequenceInput(table, request.tokens, [], request.req_index, table.num_computed + rows)
                    )
        return decodes, prefills, budget - left

    def _extend(self, sequence: Sequence, draft: Draft, sampled: Iterator[SampledToken]) -> None:
        try:
            chunk = sequence.request.extend(sampled, drafted=len(draft.parents))
            sequence.advance(draft, sum(chunk.from_draft))
            if chunk.result:
                self.remove(sequence.request)
            self._retrying = [each for each in self._retrying if each is not sequence]
            sequence.deliver(chunk)
        except Exception as error:
            self._fail(sequence, error)
        except BaseException:
            self._fail(sequence, SpecfastError("the request was interrupted"))
            raise
