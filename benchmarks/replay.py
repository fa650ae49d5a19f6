"""Runs the real planner against recorded answers, on a simulated clock.

A recording has the target's tokens, and the drafter's ranking for each of them. Off the target's path
the drafter was not recorded. There it gets the ranking of the same position, which keeps its
confidence realistic, and nothing that it says there can be accepted. The host's time is not simulated.
"""

import math
import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from specfast.drafters.base import Drafting, Path, Proposer, Ranking, Speculator, batched, run_drafting
from specfast.planning.planner import Planner
from specfast.planning.request_plan import RequestPlan
from specfast.planning.stats import PlannerStats
from specfast.runtime.kv_pool import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.tree import Draft
from specfast.settings import Settings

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


class Cost(NamedTuple):
    prefill: float
    decode: float


class Replay(Speculator):
    """Stands in for an engine. Like one, it keeps what its planner learns from one request to the next."""

    def __init__(self, machine: Machine, seed: int = 0) -> None:
        self.machine, self.bytes_per_pass = machine, round(machine.draft_share * _TARGET_BYTES)
        self._random, self._now, self._spent, self._rows = random.Random(seed), 0.0, 0.0, 0
        self._stats = PlannerStats(self, machine.cheap_rows, _TARGET_BYTES, lambda: self._now)
        self.draft_sizes: dict[int, list[float]] = defaultdict(list)  # They are by the batch's size.
        self.draft_passes: list[int] = []  # Each pass of the drafter has the length of the text at the time.

    def _spend(self, time: float) -> None:
        """Advances the planner's clock. Its pace drifts by half, and one pass in a hundred is held up."""
        pace = self._pace * math.exp(0.2 * math.sin(self._now / self.machine.target(1) / 60))
        held_up = 4 if self._random.random() < 0.01 else 1
        self._now += time * pace * self._random.lognormvariate(0, 0.05) * held_up
        self._spent += time

    def run(self, inputs: list[SequenceInput]) -> None:
        assert self.machine.drafter
        self._rows = sum(each.stop for each in inputs)
        self.draft_passes.append(len(inputs[0].tokens))
        self._spend(self.machine.drafter(self._rows))

    @property
    def last_rows(self) -> int:
        return self._rows

    def plain(self, answers: Sequence[Answer]) -> float:
        """Returns the time that plain decoding takes for this batch, after the prefill."""
        lengths = [len(answer.tokens) for answer in answers]
        return sum(self.machine.target(sum(n > at for n in lengths)) for at in range(1, max(lengths)))

    def generate(self, answers: Sequence[Answer], chain: int | None = None) -> Cost:
        """Runs the requests as one batch, by the planner or with chains of a fixed length.

        The cost is free of the clock's noise, so the planner's decisions are all that changes it.
        """
        self._pace = self._random.lognormvariate(0, 0.15)  # The machine's load changes between requests.
        proposers = [_Recorded(answer) for answer in answers]
        plans = {
            each: RequestPlan(self._stats, each.request.tokens, each if self.machine.drafter else None)
            for each in proposers
        }
        prefill, self._spent = self.machine.target(sum(len(answer.prompt) for answer in answers)), 0.0
        while running := {each: plan for each, plan in plans.items() if each.left}:
            rooms = [max(_LIMIT, len(each.answer.tokens)) - each.generated - 1 for each in running]
            drafts: list[Draft]
            if chain is None:
                by_plan = dict(zip(running.values(), rooms, strict=True))
                planner = Planner(self._stats, by_plan, 0, self.machine.max_rows - len(running))
                drafts = run_drafting(planner.drafts(), self)
            else:
                drafts = run_drafting(batched([each.chain(chain) for each in running]), self)
            rows = len(drafts) + sum(len(draft.parents) for draft in drafts)
            self.draft_sizes[len(drafts)].append(rows / len(drafts) - 1)
            with planner.verifying(partial(int, rows)) if chain is None else nullcontext():
                self._spend(self.machine.target(rows))
            for (each, plan), draft in zip(running.items(), drafts, strict=True):
                accepted = each.verify(draft)
                plan.advance(draft, accepted)
                each.advance(accepted)
        return Cost(prefill, self._spent)


class _Recorded(Proposer):
    """Proposes from a recording. It reads and skips the text as a draft model does."""

    first_pass_rows = 2

    def __init__(self, answer: Answer) -> None:
        super().__init__(RequestState(answer.prompt, Settings(seed=0)))
        self.answer = answer
        self.request.tokens.append(answer.tokens[0])  # The prefill gives the first token.
        self._done = self._skipped = 0  # It is done with this many tokens, of which it has skipped these.

    @property
    def generated(self) -> int:
        return len(self.request.tokens) - len(self.answer.prompt)

    @property
    def left(self) -> int:
        return len(self.answer.tokens) - self.generated

    def verify(self, draft: Draft) -> int:
        """Extends the request as the target would, and returns the number of accepted tokens."""
        nodes = {pair: index for index, pair in enumerate(zip(draft.parents, draft.tokens, strict=True), 1)}
        node = accepted = 0
        for token in self.answer.tokens[self.generated :]:
            self.request.tokens.append(token)
            if not (node := nodes.get((node, token), 0)):
                break
            accepted += 1
        return accepted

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

    def propose(self, paths: list[Path]) -> Drafting[list[list[Ranking]]]:
        rows = len(paths) if paths[0] else self.pending_rows
        yield [SequenceInput(BlockTable(), self.request.tokens, [], 0, stop=rows)]
        self._done = len(self.request.tokens)
        return [[self._ranking(self.generated + len(path))] for path in paths]

    def _ranking(self, index: int) -> Ranking:
        """Picks between the two recordings whose amounts of context are the nearest to its own."""
        levels, read = sorted(self.answer.rankings), len(self.answer.prompt) - self._skipped
        above = min(bisect_right(levels, read), len(levels) - 1)
        low, high = levels[max(above - 1, 0)], levels[above]
        evenly = index * 0.618 % 1
        rankings = self.answer.rankings[high if read >= low * (high / low) ** evenly else low]
        return rankings[index % len(rankings)]

    def advance(self, accepted: int) -> None:
        if self._done == len(self.request.tokens) - accepted - 1:
            self._done += max(accepted - 1, 0)
