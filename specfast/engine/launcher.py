"""Gives the device all work of a round, without waiting for any of it."""

from collections.abc import Callable
from typing import NamedTuple

from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft, Drafting, PassEnd
from specfast.engine.pass_times import PassTimes
from specfast.engine.sequence import Sequence
from specfast.models.layers.moe import MoeConfig
from specfast.planning.fixed import FixedRule
from specfast.planning.planner import Planner
from specfast.planning.stats import Plan, PlannerStats
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.target import Outcome, Target


class SchedulerOutput(NamedTuple):
    """What the scheduler has chosen for a round."""

    decodes: list[Sequence]  # These get tokens.
    prefills: list[SequenceInput]
    prefill_rows: int  # This includes the last chunks of the prompts among the decodes.


class LaunchedRound(NamedTuple):
    drafts: dict[Sequence, Draft | None]  # They are in the order of the outcome's requests.
    plan: Plan | None
    collect: Callable[[], Outcome]  # It waits for the device.


class Launcher:
    def __init__(self, target: Target, speculator: Speculator | None) -> None:
        backend, self._batch, weights = target.decoder.backend, target.decoder.batch, target.decoder.weights
        # With experts, each further row reads further weights. The planner goes on to learn how many.
        cheap_rows = 2 if target.decoder.config.of_kind(MoeConfig) else backend.cheap_rows
        stats = PlannerStats(speculator, backend.buckets, cheap_rows, weights.bytes_per_pass)
        self._target, self._queue, self.times = target, backend.queue, PassTimes(backend.queue, speculator)
        self.planner = Planner(stats, backend.queue, target.trees.prices)
        self.drafting = Drafting(backend, target.trees, self._batch, target.sampler, speculator)
        self._backend = backend
        self._compilations = backend.compilations  # The count at the end of the last launch.

    def launch(self, work: SchedulerOutput, runner: ModelRunner, started: float) -> LaunchedRound | None:
        """Launches the drafter's passes and the target's. Returns None if no sequence gets a token."""
        target, queue = self._target, self._queue
        drafts, plan = self._choose_drafts(work, started)
        inputs, nodes = [], 0
        for each, draft in drafts.items():
            request, room = each.request, draft.nodes if draft else 0
            target.sampler.prepare(request, each.rejection)
            inputs.append(SequenceInput.of(each.block_table, request.tokens, [request.root], room))
            nodes += room
        if not (inputs := inputs + work.prefills):
            return None

        # Staging runs the prefill rows that do not fit beside the others.
        began = queue.mark() if work.prefill_rows else None
        rows = runner.stage(inputs, target.trees.plain if nodes else self._batch, nodes) + nodes
        pass_ends = plan.pass_ends if plan and not work.prefill_rows else None
        staged = drafted = queue.mark()
        if pass_ends is not None:
            pass_ends.append(PassEnd(staged, 0))
        constraints = {
            index: own for index, each in enumerate(drafts) if (own := each.request.constraint) and own.active
        }
        if nodes:
            masks = self.drafting.launch(list(drafts.values()), pass_ends, constraints)
            self.times.note(staged, drafted := queue.mark(), drafter=True)
        else:
            masks = {row: constraint.mask() for row, constraint in constraints.items()}
        target.sampler.set_masks(masks)
        if masks:
            drafted = queue.mark()
        runner.replay(rows)
        self.times.note(drafted, verified := queue.mark(), drafter=False)
        if began is not None:
            self.times.note(began, staged, drafter=False)
        if pass_ends is not None:
            pass_ends.append(PassEnd(verified, rows, drafted))
        runner.mark_computed(inputs)
        if not drafts:
            return None
        requests = [each.request for each in drafts]
        collect = target.collector(requests, len(drafts) + nodes, bool(nodes))
        # A round in which a kernel compiled is no guide to the cost of another.
        if plan and self._backend.compilations != self._compilations:
            plan.pass_ends = None
        self._compilations = self._backend.compilations
        return LaunchedRound(drafts, plan, collect)

    def _choose_drafts(
        self, work: SchedulerOutput, started: float
    ) -> tuple[dict[Sequence, Draft | None], Plan | None]:
        """Returns each sequence's draft, the planner's last, and its plan if it has made one."""
        drafts: dict[Sequence, Draft | None] = {}
        planned, others = {}, work.prefill_rows
        for each in work.decodes:
            if isinstance(rule := each.rule, FixedRule):
                others += rule.reserved_rows(max_draft := each.request.max_draft)
                drafts[each] = rule.draft(max_draft)
            else:
                planned[each] = rule
        if not planned or self.planner.stats.host.out_of_budget(started):
            for each in planned:
                drafts[each] = None
            return drafts, None
        max_drafts = {rule: each.request.max_draft for each, rule in planned.items()}
        spare = max(self._batch.max_outputs - others - len(planned), 0)
        plan = self.planner.plan(max_drafts, others, spare, started)
        drafts.update(zip(planned, plan.drafts, strict=True))
        return drafts, plan
