"""Continuous batching: decides which requests run, and runs one round for all of them.

A scheduler serves one thread at a time, which the engine loop sees to.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import cast

from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import History
from specfast.engine.launcher import LaunchedRound, Launcher, SchedulerOutput
from specfast.engine.request import Request, ScoreRequest
from specfast.engine.sequence import Deliver, Sequence
from specfast.engine.throttle import GrammarThrottle
from specfast.errors import SpecfastError, one_line
from specfast.planning.stats import Plan
from specfast.results import Logprob
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Outcome, Target, Verified
from specfast.utils.logging import log
from specfast.utils.machine import as_capacity_error

RETRY_WARNING = "a round failed with %s: trying its requests one by one"
_PREFILL_CHUNK = 8  # Beside running requests, a prefill chunk has this many times the rows that are cheap.


class DeviceLost(SpecfastError):
    """The device can no longer be used, by this engine or by any other in the process."""


class Scheduler:
    def __init__(self, target: Target, speculator: Speculator | None, history: History | None = None) -> None:
        self.target, self.speculator, self._history = target, speculator, history
        backend, self._batch = target.decoder.backend, target.decoder.batch
        self._launcher = Launcher(target, speculator)
        self.queue, self.planner = backend.queue, self._launcher.planner
        self._chunk = min(_PREFILL_CHUNK * backend.cheap_rows, self._batch.max_rows)
        # Every running sequence arrived before every waiting one.
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Request, Sequence] = OrderedDict()
        # These were in a round that failed, and run alone until they gain a token.
        self._retrying: list[Sequence] = []
        self._rounds = 0
        self._throttle = GrammarThrottle()
        # These have yet to get the last round's text, and the planner has yet to learn from that round.
        self._late: OrderedDict[Sequence, None] = OrderedDict()
        self._last_round: tuple[Plan, Outcome] | None = None

    def __del__(self) -> None:
        if self.speculator:
            self.speculator.close()

    def add(self, request: Request, deliver: Deliver) -> None:
        self.waiting[request] = Sequence(request, deliver, self.target, self.speculator, self._history)

    def remove(self, request: Request) -> None:
        if sequence := next((each for each in self.running if each.request is request), None):
            sequence.release()
            self.running.remove(sequence)
        if sequence := sequence or self.waiting.pop(request, None):  # A waiting sequence holds no pages.
            sequence.end()
            self._late.pop(sequence, None)
            self._retrying = [each for each in self._retrying if each is not sequence]

    def fail_all(self, error: Exception) -> None:
        for sequence in (*self.running, *self.waiting.values()):
            self._fail(sequence, error)

    def warm_up(self) -> None:
        self.target.warm_up()
        self._launcher.drafting.warm_up()
        if self.speculator:
            self.speculator.warm_up()

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.remove(sequence.request)
        sequence.deliver(as_capacity_error(error))

    def _fits(self, pages: int) -> bool:
        """Says whether this many pages are free beside all that the running sequences may need in a round."""
        pool = self.target.pool
        if (spare := pool.size - pages - sum(each.pages_needed for each in self.running)) >= 0:
            return True
        # A page that several share counts once. Finding those takes longer, so it is done only now.
        return spare + sum(len(each.block_table.pages) for each in self.running) >= int(pool.held().sum())

    def _preempt_for(self, pages: int) -> None:
        """Preempts the latest arrivals until this many pages are free."""
        while self.running and not self._fits(pages):
            (latest := self.running[-1]).release()
            self.waiting[latest.request] = self.running.pop()
            self.waiting.move_to_end(latest.request, last=False)

    def _admit(self) -> None:
        self._preempt_for(0)
        running, waiting, slots = self.running, self.waiting, self._batch.max_batch
        while waiting and len(running) < slots:
            first = next(iter(waiting.values()))
            # Each running request keeps a page to grow by, or the new one would soon be preempted.
            pages = first.pages_needed + len(running)
            if not self._fits(pages) and not self._fits(pages - first.shared_pages):
                break
            taken = {each.request.req_index for each in running}
            first.request.req_index = min(set(range(slots)) - taken)
            running.append(waiting.pop(first.request))
            first.match_prefix()

    def step(self) -> None:
        """Runs a round: it drafts, verifies and keeps what was accepted. Plain decoding drafts nothing."""
        self._admit()
        retried = [each for each in self._retrying if each in self.running][:1]
        members = self._throttle.members(retried or self.running)
        try:
            self._round(members)
            self._throttle.charge(members)
        except BaseException as error:
            self._preempt_for(self.target.pool.size)  # No request's cache can be trusted any more.
            group = self.target.decoder.group
            if not isinstance(error, Exception) or (group and group.mid_pass):  # The ranks are out of sync.
                raise
            self._check_device(error)
            if len(members) == 1:
                self._finish_late()
                if not members[0].ended:  # The last round's text may have met a stop string.
                    self._fail(members[0], error)
            else:
                log.warning(RETRY_WARNING, type(error).__name__)
                self._retrying = [each for each in members if not each.ended]

    def _check_device(self, error: Exception) -> None:
        try:
            self.queue.check()
        except RuntimeError:  # After an illegal address, for one, every later call on a GPU fails.
            raise DeviceLost(f"the device has failed ({one_line(error)}): start the process again") from error

    def _score(self, members: list[Sequence]) -> list[Sequence]:
        """Scores a chunk of the first prompt that is ready for it. Returns the members with other work."""
        ready = [each for each in members if not each.request.generates and not each.num_uncomputed]
        if not ready:
            return members
        sequence = ready[0]
        request = cast(ScoreRequest, sequence.request)
        rows = min(request.num_unscored, self._batch.max_outputs)
        if len(members) > len(ready):
            rows = min(rows, self._chunk)
        start = request.next_position
        logprobs = (
            self.target.score(request, sequence.block_table, range(start, start + rows)) if rows else []
        )
        self._guarded(sequence, self._take_scores, sequence, logprobs)
        return [each for each in members if each not in ready]

    def _take_scores(self, sequence: Sequence, logprobs: list[Logprob]) -> None:
        request = cast(ScoreRequest, sequence.request)
        request.take_scores(logprobs)
        self._retrying = [each for each in self._retrying if each is not sequence]
        if not request.num_unscored:
            self.remove(request)
            sequence.deliver(request.finish())

    def _round(self, members: list[Sequence]) -> None:
        members = self._score(members)
        started = self.planner.clock()
        for each in members:
            each.sync()
        runner = next(filter(None, (each.aux_runner for each in members)), self.target.runner)
        launched = self._launcher.launch(self._schedule(self._prefill_drafter(members)), runner, started)
        self._finish_late()
        if launched:
            self._collect(launched)

    def _collect(self, launched: LaunchedRound) -> None:
        """Takes the tokens. Where the device runs by itself, all else waits for the next pass's launch."""
        drafts, plan, outcome = launched.drafts, launched.plan, launched.collect()
        self._launcher.times.waited()
        for (each, draft), verified in zip(drafts.items(), outcome.requests, strict=True):
            self._guarded(each, self._take, each, draft, verified)
        if plan:
            plan.ended, self._last_round = self.planner.clock(), (plan, outcome)
        if not self._late:
            self._finish_late()

    def _take(self, sequence: Sequence, draft: Draft | None, verified: Verified) -> None:
        first = not sequence.request.has_output
        sequence.advance(draft, verified)
        if self.queue.asynchronous and not first and not sequence.request.ending:
            self._late[sequence] = None
        else:
            self._deliver(sequence)

    def _finish_late(self) -> None:
        """Turns the last round's tokens into text, delivers them, and lets the planner learn from them."""
        while self._late:
            each = self._late.popitem(last=False)[0]
            self._guarded(each, self._deliver, each)
        self._launcher.times.read()
        if last_round := self._last_round:
            self._last_round = None
            self.planner.learn(*last_round)

    def _prefill_drafter(self, members: list[Sequence]) -> list[Sequence]:
        """Has the drafter read one chunk for a request that it lags behind, and returns the ready ones."""
        chunks = {each: chunk for each in members if (chunk := each.draft_prefill(self._batch.max_rows))}
        if self.speculator and chunks:
            start = self.queue.mark()
            self.speculator.run([next(iter(chunks.values()))])
            self._launcher.times.note(start, self.queue.mark(), drafter=True)
        return [each for each in members if each not in chunks]

    def _schedule(self, members: list[Sequence]) -> SchedulerOutput:
        self._rounds += 1
        decodes, outputs, prefills = [], self._batch.max_outputs, []
        # Drafts of a fixed size may not all fit. Whoever has waited longest goes first.
        ready = [each for each in members if each.request.generates and not each.num_uncomputed]
        for each in sorted(ready, key=lambda each: each.last_round):
            if (rows := each.rule.reserved_rows(each.request.max_draft)) <= outputs:
                decodes.append(each)
                each.last_round, outputs = self._rounds, outputs - rows
        left = budget = self._chunk if decodes else self._batch.max_rows
        for each in members:
            if left and (rows := min(each.num_uncomputed, left)):
                request, table, left = each.request, each.block_table, left - rows
                # The last chunk of a prompt gives the first token. After a preemption it gives none.
                if left and outputs and request.generates and not request.has_output:
                    decodes.append(each)
                    outputs, left = outputs - 1, left - 1
                else:
                    prefills.append(
                        SequenceInput(table, request.tokens, [], request.req_index, table.num_computed + rows)
                    )
        return SchedulerOutput(decodes, prefills, budget - left)

    def _deliver(self, sequence: Sequence) -> None:
        chunk = sequence.request.extend(self._launcher.times)
        if chunk.result:
            self.planner.stats.learn_length(
                len(chunk.result.token_ids), chunk.result.finish_reason == "length"
            )
            self.remove(sequence.request)
        if self._retrying:
            self._retrying = [each for each in self._retrying if each is not sequence]
        sequence.deliver(chunk)

    def _guarded(self, sequence: Sequence, work: Callable[..., None], *arguments: object) -> None:
        """Does work for one sequence, which ends if that fails."""
        try:
            if not sequence.ended:  # Its text may have met a stop string while its next round ran.
                work(*arguments)
        except Exception as error:
            self._fail(sequence, error)
        except BaseException:
            self._fail(sequence, SpecfastError("the request was interrupted"))
            raise
