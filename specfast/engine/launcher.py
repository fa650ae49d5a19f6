"""Gives the device all work of a round, without waiting for any of it."""

from collections.abc import Callable
from typing import NamedTuple

from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft, Drafting
from specfast.engine.request import EngineRequest
from specfast.engine.scheduler import SchedulerOutput
from specfast.planning.fixed import FixedRule
from specfast.planning.planner import Planner
from specfast.planning.round import Plan
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Outcome, Target
from specfast.runtime.timeline import Timeline

Drafts = dict[EngineRequest, Draft | None]  # Each request that gets tokens has a draft, or decodes plainly.


class LaunchedRound(NamedTuple):
    drafts: Drafts  # In the order of the outcome's requests.
    is_plain: bool  # Whether it has no tree, so that each of those requests has one row and gets one token.
    plan: Plan | None  # None if the planner has nothing to learn from the round.
    timeline: Timeline
    collect: Callable[[], Outcome]  # Waits for the device.


class Launcher:
    """Has the role of vLLM's model runner, but drafts before the target's pass and not after it."""

    def __init__(self, target: Target, speculator: Speculator | None, planner: Planner) -> None:
        self._target = target
        self._speculator = speculator
        self._planner = planner
        self.drafting = Drafting(target.backend, target.trees, target.batch, target.sampler, speculator)

    def launch(
        self, work: SchedulerOutput, timeline: Timeline, unread: LaunchedRound | None
    ) -> LaunchedRound | None:
        """Launches the drafter's passes and the target's. Returns None if no request gets a token.

        Behind a plain round that is still `unread`, this one is plain too, and is fed on the device.
        """
        if work.draft_prefill and self._speculator:
            timeline.begin()
            self._speculator.run([work.draft_prefill])
            timeline.end("drafting")
        if not work.decodes and not work.prefills:
            return None
        drafts, plan = self._choose_drafts(work, timeline.started, may_draft=unread is None)
        # Prefill rows would pass for the cost of drafted ones.
        timeline.timed = bool(plan and plan.wants_timing) and not work.prefill_rows
        nodes = self._launch_passes(work, drafts, timeline, unread)
        if not drafts:
            return None
        collect = self._target.collector(list(drafts), len(drafts) + nodes, nodes > 0)
        return LaunchedRound(drafts, nodes == 0, plan, timeline, collect)

    def _choose_drafts(
        self, work: SchedulerOutput, now: float, may_draft: bool
    ) -> tuple[Drafts, Plan | None]:
        """A request's `rule` is a FixedRule, or under "auto" its state in the planner.

        Fixed rules take their rows first. The planner shares out the rest, and its requests come last.
        """
        drafts: Drafts = {}
        planned = {}
        other_rows = work.prefill_rows  # The rows of the target's pass that are not the planner's to give.
        for request in work.decodes:
            if isinstance(request.rule, FixedRule):
                other_rows += request.rule.reserved_rows(request.max_draft)
                drafts[request] = request.rule.draft(request.max_draft)
            else:
                request.rule.max_draft = request.max_draft
                planned[request] = request.rule
        # Each planned request needs one row for its last token. What is left can hold drafted tokens.
        spare_rows = max(self._target.config.max_outputs - other_rows - len(planned), 0) if may_draft else 0
        plan = self._planner.plan(list(planned.values()), other_rows, spare_rows, now) if planned else None
        drafts.update(zip(planned, plan.drafts, strict=True) if plan else dict.fromkeys(planned))
        return drafts, plan

    def _launch_passes(
        self, work: SchedulerOutput, drafts: Drafts, timeline: Timeline, unread: LaunchedRound | None
    ) -> int:
        """Stages the batch, grows the trees into it, and verifies.

        Only the device learns how large the trees get. This returns their bound, in nodes for all together.
        """
        target = self._target
        runner = target.aux_runner if target.aux_runner and work.speculates else target.runner
        inputs = []
        constraints = {}
        unread_rows = {request: row for row, request in enumerate(unread.drafts)} if unread else {}
        sources = {}  # For each row whose token is in flight, the row of the last round that samples it.
        for index, (request, draft) in enumerate(drafts.items()):
            target.sampler.prepare(request, request.rejection)
            room = draft.nodes if draft else 0
            if request in unread_rows:
                sources[index] = unread_rows[request]
            root = request.root_in_flight if index in sources else request.root
            inputs.append(SequenceInput.of(request.block_table, request.tokens, [root], room))
            if request.constraint and request.constraint.active:
                constraints[index] = request.constraint
        nodes = sum(sequence.room for sequence in inputs)
        inputs += work.prefills

        # With drafts, the rows go to `trees.plain`, from which the op `grow` writes the target's batch.
        # Staging also runs the prefill rows that do not fit in that batch. Otherwise it is the host's work,
        # which lies outside the timeline's spans.
        if work.prefill_rows:
            timeline.begin()
        rows = runner.stage(inputs, target.trees.plain if nodes else target.batch, nodes) + nodes
        if work.prefill_rows:
            timeline.end("prefill")
        else:
            timeline.begin()

        if nodes:
            masks = self.drafting.launch(list(drafts.values()), constraints, timeline)
            timeline.end("drafting")
        else:
            masks = {row: constraint.mask() for row, constraint in constraints.items()}
        target.sampler.set_masks(masks)
        if masks:
            timeline.begin()  # Making masks is the host's work.
        if sources:
            target.feed_tokens(sources)

        runner.replay(rows)
        timeline.end("verify", rows)
        runner.mark_computed(inputs)
        return nodes
