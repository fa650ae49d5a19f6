"""Runs rounds: schedule, launch, collect, deliver. It serves one thread at a time, which the loop sees to.

Where the device runs by itself, a plain round is launched before the last one is collected, as under vLLM's
async scheduling. That needs only the last round's lengths, since its tokens are fed on the device.
"""

from collections.abc import Callable

from specfast.backends.state import INVALID
from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import History
from specfast.engine.clock import EngineClock
from specfast.engine.launcher import LaunchedRound, Launcher
from specfast.engine.output import NewTokens
from specfast.engine.request import EngineRequest, ScoreRequest
from specfast.engine.scheduler import Scheduler, SchedulerConfig
from specfast.errors import SpecfastError, one_line
from specfast.planning.planner import Planner
from specfast.planning.request_plan import RequestPlan
from specfast.planning.round import Plan
from specfast.results import Chunk, Logprob
from specfast.runtime.target import Outcome, Target, Verified
from specfast.runtime.timeline import Timeline
from specfast.utils.logging import log
from specfast.utils.machine import as_capacity_error

RETRY_WARNING = "a round failed with %s: trying its requests one by one"


class DeviceLost(SpecfastError):
    """The device can no longer be used, by this engine or by any other in the process."""


class Stepper:
    """Has the role of vLLM's EngineCore: `add_request`, `abort` and `step`.

    `step` returns nothing, since each request's outputs go to its own `deliver`.
    """

    def __init__(self, target: Target, speculator: Speculator | None, history: History | None = None) -> None:
        self.speculator = speculator
        self.target = target
        self.queue = target.backend.queue
        self.clock = EngineClock(speculator)
        config = SchedulerConfig.of(target.batch, target.backend.cheap_rows)
        self.scheduler = Scheduler(config, target.pool, on_release=target.sampler.forget)
        self.planner = Planner(target.config, speculator, self.queue, target.trees.costs)
        self._launcher = Launcher(target, speculator, self.planner)
        self._history = history
        self._unread: LaunchedRound | None = None  # A round that is launched and not yet collected.
        # Where the device runs by itself, detokenizing a round and learning from it wait until the next
        # round is launched, so that the device is busy meanwhile.
        self._deferred_tokens: dict[EngineRequest, NewTokens] = {}
        self._deferred_learning: tuple[Plan, Outcome, Timeline] | None = None

    def __del__(self) -> None:
        if self.speculator:
            self.speculator.close()

    def add_request(self, request: EngineRequest) -> None:
        request.start(self.speculator, self._history)
        self.scheduler.add(request)

    def abort(self, request: EngineRequest) -> None:
        """Ends a request without telling its reader. One that has already ended is left alone."""
        if self.scheduler.remove(request):
            request.end(self._history)
            self._deferred_tokens.pop(request, None)
        if self._unread and all(other.ended for other in self._unread.drafts):
            self._unread = None  # Nobody waits for it.

    def fail_all(self, error: Exception) -> None:
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            self._fail(request, error)

    def warm_up(self) -> None:
        self.target.warm_up()
        self._launcher.drafting.warm_up()
        if self.speculator:
            self.speculator.warm_up()

    def step(self) -> None:
        """Runs a round: it drafts, verifies and keeps what was accepted. Plain decoding drafts nothing."""
        with self.clock.running(), self.queue.current():
            batch = self.scheduler.admit()
            try:
                self._run_round(batch)
            except BaseException as error:
                self._unread = None
                self.scheduler.preempt_all()  # No request's cache can be trusted any more.
                group = self.target.decoder.group
                ranks_out_of_sync = group and group.mid_pass
                if ranks_out_of_sync or not isinstance(error, Exception):
                    raise
                self._recover(batch, error)

    def _run_round(self, batch: list[EngineRequest]) -> None:
        """Collects at most one round, so that a token that has been delivered never waits for the next.

        A round stays in flight if the next can be launched ahead. The next step then collects it.
        """
        last, self._unread = self._unread, None
        if last and not self._can_launch_ahead(last, batch):
            self._collect(last)
            return
        try:
            self._unread = self._launch(batch, last)
        finally:
            if last:  # Its tokens are good even if the launch has failed.
                self._collect(last)
        self._finish_deferred()
        if not last and self._unread and not self._can_launch_ahead(self._unread, batch):
            launched, self._unread = self._unread, None
            self._collect(launched)
        self.scheduler.throttle.charge(batch)

    def _can_launch_ahead(self, unread: LaunchedRound, batch: list[EngineRequest]) -> bool:
        """Says whether the batch's next round should be launched before this one is collected."""
        if not self.queue.asynchronous or not unread.is_plain:
            return False  # Only the device knows how much of a tree it accepts.
        for request in unread.drafts:
            preempted = not (request.ended or request.token_in_flight)
            if preempted or (request.constraint and request.constraint.active):
                return False  # Recomputing its text or making its mask needs the token on the host.
        if all(request.token_in_flight and not request.has_output for request in batch):
            return False  # Nothing is to delay the first tokens, if they are all that the batch waits for.
        may_plan = self.planner.has_budget and self.scheduler.has_spare_rows(batch)
        return not any(
            request.has_fixed_drafts  # A draft starts from the last token.
            or (may_plan and isinstance(request.rule, RequestPlan))
            or isinstance(request, ScoreRequest)  # Its pass overwrites the sampled tokens.
            or request.runs_alone  # A retry must not fail in another request's turn.
            for request in batch
        )

    def _launch(self, batch: list[EngineRequest], unread: LaunchedRound | None) -> LaunchedRound | None:
        if scoring := self.scheduler.schedule_scoring(batch):
            request, positions = scoring
            logprobs = self.target.score(request, request.block_table, positions) if positions else []
            self._guarded(self._take_scores, request, logprobs)
        timeline = Timeline(self.queue, self.planner.clock())
        work = self.scheduler.schedule([request for request in batch if not request.ended])
        launched = self._launcher.launch(work, timeline, unread)
        if work.decodes or work.prefills or work.draft_prefill:
            self.clock.launch(timeline)
        return launched

    def _collect(self, launched: LaunchedRound) -> None:
        outcome = launched.collect()
        timeline = launched.timeline
        self.clock.finish(timeline)
        for (request, draft), verified in zip(launched.drafts.items(), outcome.requests, strict=True):
            self._guarded(self._take_tokens, request, verified, draft)
        if launched.plan:
            timeline.ended = self.planner.clock()
            self._deferred_learning = (launched.plan, outcome, timeline)
        if not self._deferred_tokens:
            self._finish_deferred()

    def _take_tokens(self, request: EngineRequest, verified: Verified, draft: Draft | None) -> None:
        is_first = not request.has_output
        new = request.take(verified, draft)
        self.scheduler.keep_accepted(request, len(verified.tokens) - 1)
        # The first token is not kept waiting, and one that ends the request must not lead to another round.
        if not self.queue.asynchronous or is_first or new.finish_reason or new.tokens[-1] == INVALID:
            self._deliver(request, new)
        else:
            self._deferred_tokens[request] = new

    def _take_scores(self, request: ScoreRequest, logprobs: list[Logprob]) -> None:
        request.take_scores(logprobs)
        request.runs_alone = False
        if not request.num_unscored:
            self.abort(request)
            request.deliver(Chunk([], [], [], request.output.result(request, "length")))

    def _deliver(self, request: EngineRequest, new: NewTokens) -> None:
        chunk = request.output.process(request, new, self.clock)
        request.runs_alone = False
        if result := chunk.result:
            self.planner.stats.learn_length(len(result.token_ids), cut_short=result.finish_reason == "length")
            self.abort(request)
        request.deliver(chunk)

    def _finish_deferred(self) -> None:
        for request in list(self._deferred_tokens):
            self._guarded(self._deliver, request, self._deferred_tokens.pop(request))
        if arguments := self._deferred_learning:
            self._deferred_learning = None
            self.planner.learn(*arguments)
        self.clock.totals()  # Reading the events now keeps them from piling up.

    def _recover(self, batch: list[EngineRequest], error: Exception) -> None:
        """Ends the request that was alone in a failed round. Several are retried one by one."""
        try:
            self.queue.check()
        except RuntimeError:  # After an illegal address, for one, every later call on a GPU fails.
            raise DeviceLost(f"the device has failed ({one_line(error)}): start the process again") from error
        if len(batch) == 1:
            self._finish_deferred()
            if not batch[0].ended:  # The last round's text may have met a stop string.
                self._fail(batch[0], error)
        else:
            log.warning(RETRY_WARNING, type(error).__name__)
            for request in batch:
                request.runs_alone = True

    def _guarded(self, work: Callable[..., None], request: EngineRequest, *arguments: object) -> None:
        """Does work for one request, which alone ends if that fails."""
        try:
            if not request.ended:  # Its text may have met a stop string while its next round ran.
                work(request, *arguments)
        except Exception as error:
            self._fail(request, error)
        except BaseException:
            self._fail(request, SpecfastError("the request was interrupted"))
            raise

    def _fail(self, request: EngineRequest, error: Exception) -> None:
        self.abort(request)
        request.deliver(as_capacity_error(error))
