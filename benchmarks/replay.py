"""Runs the real planner against recorded answers, on a simulated clock.

A recording has the target's tokens, and the drafter's ranking for each of them. Off the target's path
the drafter was not recorded. There it gets the ranking of the same position, which keeps its
confidence realistic, and nothing that it says there can be accepted. The trees are grown by the
cpu back end's own op.
"""

import math
import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specfast.backends.queue import Queue
from specfast.backends.state import ForwardBatch, Sampler, table_of
from specfast.backends.trees import TREE, DraftTrees
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.drafting import Draft, Drafting, PassEnd
from specfast.drafters.ngram import History, Lookup
from specfast.planning.calibration import Ranking
from specfast.planning.fixed import FixedRule
from specfast.planning.planner import Planner
from specfast.planning.request_plan import RequestPlan
from specfast.planning.stats import PlannerStats
from specfast.runtime.block_table import BlockTable
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Outcome, Verified
from specfast.settings import Settings

_SLOTS = 8
_LIMIT = 256  # A request does not know when its answer will end, only that it has this limit.
_TARGET_BYTES = 10**9


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    rankings: dict[int, list[Ranking]]  # They are keyed by how many of the prompt's tokens the drafter read.


@dataclass(frozen=True)
class Machine:
    """Gives the time of a pass by its rows, in any unit, and what the engine would assume beforehand."""

    target: Callable[[int], float]
    drafter: Callable[[int], float] | None  # Without a drafter there is only lookup.
    draft_share: float = 0.08
    cheap_rows: int = 4
    max_rows: int = 96
    buckets: tuple[int, ...] = ()  # A GPU has these below `max_rows`.
    idle_share: float = 0.01  # A pass of the drafter with no row takes this share of one with a row.
    planning: float = 0  # The host takes this much longer for a planned round than for a plain one.
    history: bool = False  # With True, lookup also searches the earlier answers.


class Cost(NamedTuple):
    prefill: float
    decode: float


class _Clock(Queue):
    now = 0.0

    def mark(self) -> float:
        return self.now


class Replay(Speculator):
    """Stands in for an engine. Like one, it keeps what its planner learns from one request to the next."""

    def __init__(self, machine: Machine, seed: int = 0) -> None:
        from specfast.backends.cpu import CpuBackend  # A plain checkout must still collect the tests.

        self.machine, self.bytes_per_pass = machine, round(machine.draft_share * _TARGET_BYTES)
        self._random, self._spent, self._buckets = (
            random.Random(seed),
            0.0,
            (*machine.buckets, machine.max_rows),
        )
        backend = CpuBackend(float32=False, threads=1)
        backend.queue = self._clock = _Clock(backend.device)
        self._batch = ForwardBatch(machine.max_rows, _SLOTS, backend.device)
        self._trees = trees = DraftTrees(self._batch)
        self._drafting = Drafting(backend, trees, self._batch, Sampler(1, _SLOTS, backend.device), self)
        stats = PlannerStats(self, self._buckets, machine.cheap_rows, _TARGET_BYTES)
        self.planner = Planner(stats, self._clock, trees.prices, self._clock.mark)
        self.history = History() if machine.history else None
        self._proposers: list[_Recorded] = []
        self.draft_sizes: dict[int, list[float]] = defaultdict(list)  # They are by the batch's size.
        self.draft_passes: list[int] = []  # Each pass of the drafter has the length of the text at the time.

    def _spend(self, time: float) -> None:
        """Advances the planner's clock. Its pace drifts by half, and one pass in a hundred is held up."""
        pace = self._pace * math.exp(0.2 * math.sin(self._clock.now / self.machine.target(1) / 60))
        held_up = 4 if self._random.random() < 0.01 else 1
        self._clock.now += time * pace * self._random.lognormvariate(0, 0.05) * held_up
        self._spent += time

    def _rank(self, nodes: list[tuple[int, int]], rows: int) -> None:
        """Runs a pass of the drafter that ranks these nodes, each a request slot and a depth."""
        assert self.machine.drafter
        tokens, scores = self._trees.tokens.numpy(), self._trees.scores.numpy()
        for row, (req_index, depth) in enumerate(nodes):
            ranking, scores[row] = self._proposers[req_index].ranking(depth), -np.inf
            tokens[row, : len(ranking)], scores[row, : len(ranking)] = list(ranking), list(ranking.values())
        if nodes:
            self.draft_passes.append(len(self._proposers[nodes[0][0]].request.tokens))
        self._spend(
            self.machine.drafter(rows) if nodes else self.machine.idle_share * self.machine.drafter(1)
        )

    def run(self, inputs: list[SequenceInput]) -> int:
        rows = sum(self._proposers[each.req_index].catch_up() for each in inputs)
        self._rank([(each.req_index, 0) for each in inputs], rows)
        return rows

    def expand(self, rows: int) -> None:
        nodes = [(row.req_index, row.position - row.base) for row in self._batch.read()]
        self._rank(nodes, max(len(nodes), paid_rows(self._buckets, rows).start))

    def plain(self, answers: Sequence[Answer]) -> float:
        """Returns the time that plain decoding takes for this batch, after the prefill."""
        lengths = [len(answer.tokens) for answer in answers]
        return sum(self.machine.target(sum(n > at for n in lengths)) for at in range(1, max(lengths)))

    def generate(self, answers: Sequence[Answer], chain: int | None = None) -> Cost:
        """Runs the requests as one batch, by the planner or with chains of a fixed length.

        The cost is free of the clock's noise, so the planner's decisions are all that changes it.
        """
        self._pace = self._random.lognormvariate(0, 0.15)  # The machine's load changes between requests.
        self._proposers = proposers = [_Recorded(answer, index) for index, answer in enumerate(answers)]
        plans = {
            each: RequestPlan(
                Lookup(each.request.tokens, self.history), each if self.machine.drafter else None
            )
            for each in proposers
        }
        prefill, self._spent = self.machine.target(sum(len(answer.prompt) for answer in answers)), 0.0
        while running := [each for each in proposers if each.left]:
            rooms = {
                plans[each]: max(_LIMIT, len(each.answer.tokens)) - each.generated - 1 for each in running
            }
            if chain is not None:
                rules = (FixedRule(chain, Lookup([]), each, self) for each in running)
                self._round(running, [rule.draft(chain) for rule in rules], None)
                continue
            if self.planner.stats.host.out_of_budget(self._clock.now):
                self._round(running, [None] * len(running), None)
                continue
            plan = self.planner.plan(rooms, 0, self.machine.max_rows - len(running), self._clock.now)
            self._spend(self.machine.planning * bool(plan.prices))
            outcome, plan.ended = self._round(running, plan.drafts, plan.pass_ends), self._clock.now
            self.planner.learn(plan, outcome)
        for each in proposers:
            self.planner.stats.learn_length(each.generated, cut_short=False)
            if self.history:
                self.history.add(each.request.tokens, len(each.answer.prompt))
        return Cost(prefill, self._spent)

    def _round(
        self, running: list["_Recorded"], drafts: Sequence[Draft | None], pass_ends: list[PassEnd] | None
    ) -> Outcome:
        self._clock.upload(self._trees.plain.table, table_of([each.request.root for each in running]))
        marks = [] if pass_ends is None else pass_ends
        marks.append(PassEnd(self._clock.now, 0))
        self._drafting.launch(drafts, marks)
        trees = self._trees.state.numpy().view(TREE)[: len(running), 0]
        rows, most = int(self._batch.count), len(running) + sum(draft.nodes for draft in drafts if draft)
        self.draft_sizes[len(running)].append(rows / len(running) - 1)
        self._spend(self.machine.target(max(rows, paid_rows(self._buckets, most).start)))
        marks.append(PassEnd(self._clock.now, most))
        verified = [each.verify(tree) for each, tree in zip(running, trees, strict=True)]
        for draft, each in zip(drafts, verified, strict=True):
            if draft and draft.proposer:
                draft.proposer.advance(each.rankings)
        return Outcome(verified, trees)


class _Recorded(Proposer):
    """Proposes from a recording. It reads and skips the text as a draft model does."""

    first_pass_rows = 2

    def __init__(self, answer: Answer, req_index: int) -> None:
        super().__init__(RequestState(answer.prompt, Settings(seed=0)))
        self.answer, self.request.req_index = answer, req_index
        self.request.tokens.append(answer.tokens[0])  # The prefill gives the first token.
        self._done = self._skipped = 0  # It is done with this many tokens, of which it has skipped these.

    @property
    def generated(self) -> int:
        return len(self.request.tokens) - len(self.answer.prompt)

    @property
    def left(self) -> int:
        return len(self.answer.tokens) - self.generated

    def verify(self, tree: np.void) -> Verified:
        """Extends the request as the target would."""
        drafted, path, tokens = int(tree["selected"]), [0], []
        ancestors, drafts = (tree[name][: drafted + 1].tolist() for name in ("ancestors", "tokens"))
        nodes = {(ancestors[node] ^ 1 << node, drafts[node]): node for node in range(1, drafted + 1)}
        for token in self.answer.tokens[self.generated :]:
            tokens.append(token)
            if not (node := nodes.get((ancestors[path[-1]], token))):
                break
            path.append(node)
        self.request.tokens += tokens
        return Verified(tokens, [], drafted, tree["rankings"][path[: len(tokens)]].tolist())

    @property
    def pending_rows(self) -> int:
        return len(self.request.tokens) - self._done

    def begin(self, depth: int, rows: float = math.inf) -> int:
        length = len(self.request.tokens)
        if 2 * (length - self._skipped) <= min(length, rows):
            self._done = self._skipped = 0
        skipped = int(max(self.pending_rows - rows, 0))
        self._done, self._skipped = self._done + skipped, self._skipped + skipped
        return depth

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        return SequenceInput.of(BlockTable(), self.request.tokens, [self.request.root])

    def catch_up(self) -> int:
        rows, self._done = self.pending_rows, len(self.request.tokens)
        return rows

    def ranking(self, depth: int) -> Ranking:
        """Picks between the two recordings whose amounts of context are the nearest to its own."""
        index = self.generated + depth
        levels, read = sorted(self.answer.rankings), len(self.answer.prompt) - self._skipped
        above = min(bisect_right(levels, read), len(levels) - 1)
        low, high = levels[max(above - 1, 0)], levels[above]
        evenly = index * 0.618 % 1
        rankings = self.answer.rankings[high if read >= low * (high / low) ** evenly else low]
        return rankings[index % len(rankings)]

    def advance(self, rankings: Sequence[int]) -> None:
        self._done += next((depth for depth, own in enumerate([*rankings, -1]) if own != depth)) - 1
