"""Runs the engine's own scheduler, launcher and planner against recorded answers, on a simulated clock.

Only the two models and their caches are stand-ins. A recording has the target's tokens, and the drafter's
top-k list for each of them. Off the target's path the drafter was not recorded. There it gets the list of
the same position, which keeps its confidence realistic, and nothing that it says there can be accepted.
The trees are grown by the cpu back end's own op.
"""

import math
import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from specfast.backends.queue import Queue
from specfast.backends.state import ForwardBatch, table_of
from specfast.backends.trees import TREE, DraftTrees
from specfast.drafters.kinds.draft_model import DraftModel
from specfast.drafters.ngram import History
from specfast.engine.request import EngineRequest, Output
from specfast.engine.stepper import Stepper
from specfast.planning.calibration import TopK
from specfast.results import FinishReason
from specfast.runtime.block_table import BlockTable
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.sampler import SamplerState
from specfast.runtime.target import Outcome, Target, TargetConfig, Verified
from specfast.settings import Settings
from specfast.text.answers import AnswerFormat
from specfast.text.detokenizer import Detokenizer, Vocabulary

_SLOTS = 8
_LIMIT = 256  # A request does not know when its answer will end, only that it has this limit.
_CONTEXT = 10**6
_TARGET_BYTES = 10**9


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    # The drafter's top-k list for each token, by how many of the prompt's tokens the drafter had read.
    rankings: dict[int, list[TopK]]

    def top_k(self, index: int, read: int) -> TopK:
        """Picks between the two recordings whose amounts of context are the nearest to `read`."""
        levels = sorted(self.rankings)
        above = min(bisect_right(levels, read), len(levels) - 1)
        low = levels[max(above - 1, 0)]
        high = levels[above]
        evenly = index * 0.618 % 1
        top_ks = self.rankings[high if read >= low * (high / low) ** evenly else low]
        return top_ks[index % len(top_ks)]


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


class Replay:
    """Is an engine with recorded models. It keeps what its planner learns from one request to the next."""

    def __init__(self, machine: Machine, seed: int = 0) -> None:
        from specfast.backends.cpu.backend import CpuBackend  # A plain checkout must still collect the tests.

        self.machine = machine
        # The mean number of drafted tokens in each round, by its batch size.
        self.draft_sizes: dict[int, list[float]] = defaultdict(list)
        self.draft_passes: list[int] = []  # The length of the text at each pass of the drafter.
        self.backend = CpuBackend(float32=False, threads=1)
        self.backend.queue = self._clock = _Clock(self.backend.device)
        self.backend.buckets = (*machine.buckets, machine.max_rows)
        self._random = random.Random(seed)
        self._pace = 1.0
        self._spent = 0.0
        self.target = _RecordedTarget(self)
        drafter = _RecordedDrafter(self) if machine.drafter else None
        self.stepper = Stepper(self.target, drafter, History() if machine.history else None)
        self.stepper.planner.clock = self._clock.mark
        self.requests: list[_RecordedRequest] = []  # Those of the last batch, which are in slots 0, 1, ...
        plan = self.stepper.planner.plan

        def plan_and_spend(*arguments: Any) -> Any:
            if (made := plan(*arguments)) and self.requests[0].has_output:
                self.spend(self.machine.planning if made.costs else 0)
            return made

        self.stepper.planner.plan = plan_and_spend  # type: ignore[method-assign, assignment]

    def plain(self, answers: Sequence[Answer]) -> float:
        """Returns the time that plain decoding takes for this batch, after the prefill."""
        lengths = [len(answer.tokens) for answer in answers]
        return sum(self.machine.target(len([n for n in lengths if n > at])) for at in range(1, max(lengths)))

    def generate(self, answers: Sequence[Answer], chain: int | None = None) -> Cost:
        """Runs the requests as one batch, by the planner or with chains of a fixed length.

        The cost is free of the clock's noise, so the planner's decisions are all that changes it.
        """
        self._pace = self._random.lognormvariate(0, 0.15)  # The machine's load changes between requests.
        self._spent = 0.0
        self.requests = [_RecordedRequest(answer, chain) for answer in answers]
        outputs: list[Output] = []
        for request in self.requests:
            request.deliver = outputs.append
            self.stepper.add_request(request)
        while not all(request.ended for request in self.requests):
            self.stepper.step()
        for output in outputs:
            if isinstance(output, Exception):
                raise output
        return Cost(self.machine.target(sum(len(answer.prompt) for answer in answers)), self._spent)

    def spend(self, time: float) -> None:
        """Advances the planner's clock. Its pace drifts by half, and one pass in a hundred is held up."""
        pace = self._pace * math.exp(0.2 * math.sin(self._clock.now / self.machine.target(1) / 60))
        held_up = 4 if self._random.random() < 0.01 else 1
        self._clock.now += time * pace * self._random.lognormvariate(0, 0.05) * held_up
        self._spent += time


class _Clock(Queue):
    now = 0.0

    def mark(self) -> float:
        return self.now


class _RecordedRequest(EngineRequest):
    def __init__(self, answer: Answer, chain: int | None) -> None:
        limit = max(_LIMIT, len(answer.tokens))
        settings = Settings(seed=0, max_new_tokens=limit, speculate="auto" if chain is None else chain)
        text = Detokenizer(Vocabulary(None), [], skip_special=False)
        super().__init__(answer.prompt, settings, text, frozenset(), _CONTEXT, "recorded", AnswerFormat())
        self.answer = answer
        self.read = 0  # The tokens of the text that the drafter saw in its last pass.
        self.skipped = 0  # The other tokens of the text.

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def finish_reason(self) -> FinishReason | None:
        return "stop" if self.generated == len(self.answer.tokens) else None

    def verify(self, tree: Any) -> Verified:
        """Walks down a tree as far as it agrees with the recorded answer."""
        if tree is None:
            return Verified([self.answer.tokens[self.generated]], [], 0, [])
        drafted = int(tree["selected"])
        ancestors = tree["ancestors"][: drafted + 1].tolist()
        drafts = tree["tokens"][: drafted + 1].tolist()
        children = {(ancestors[node] ^ 1 << node, drafts[node]): node for node in range(1, drafted + 1)}
        path = [0]
        tokens = []
        for token in self.answer.tokens[self.generated :]:
            tokens.append(token)
            if not (node := children.get((ancestors[path[-1]], token))):
                break
            path.append(node)
        return Verified(tokens, [], drafted, tree["rankings"][path[: len(tokens)]].tolist())


def _ignore(*arguments: object) -> None:
    """Stands for work that only a real cache or sampler needs."""


def _endless_pool(match_prefix: Callable[..., None]) -> Any:
    def release(table: BlockTable) -> None:
        table.num_computed = 0

    return SimpleNamespace(
        size=_CONTEXT,
        match_prefix=match_prefix,
        try_reserve=lambda *_: True,
        cache_blocks=_ignore,
        release=release,
    )


class _RecordedTarget(Target):
    """Is its own runner. A batch's prompts all end in one round, which takes no time on the clock."""

    def __init__(self, replay: Replay) -> None:
        def match_all_but_one(table: BlockTable, tokens: Sequence[int], stop: int) -> None:
            table.num_computed = max(stop - 1, 0)

        self._replay = replay
        self._roots = 0
        self.backend = replay.backend
        self.decoder = cast(Any, SimpleNamespace(group=None))
        self.batch = ForwardBatch(replay.machine.max_rows, _SLOTS, self.backend.device)
        self.trees = DraftTrees(self.batch)
        self.pool = _endless_pool(match_all_but_one)
        self.sampler = SamplerState(1, _SLOTS, self.backend.queue)
        self.sampler.prepare = cast(Any, _ignore)  # type: ignore[method-assign]
        self.runner = cast(Any, self)
        self.aux_runner = None
        self.config = TargetConfig(
            self.batch.max_outputs, self.backend.buckets, replay.machine.cheap_rows, _TARGET_BYTES
        )

    def stage(self, inputs: Sequence[SequenceInput], batch: ForwardBatch, added: int) -> int:
        self.backend.queue.upload(batch.table, table_of([sequence.outputs[0] for sequence in inputs]))
        self._roots = len(inputs)
        return len(inputs)

    def replay(self, rows: int) -> None:
        if self._replay.requests[0].has_output:
            live_rows = int(self.batch.count)
            self._replay.draft_sizes[self._roots].append(live_rows / self._roots - 1)
            paid = max(live_rows, paid_rows(self.backend.buckets, rows).start)
            self._replay.spend(self._replay.machine.target(paid))

    def mark_computed(self, inputs: Sequence[SequenceInput]) -> None:
        for sequence in inputs:
            sequence.block_table.num_computed = sequence.stop + len(sequence.outputs)

    def collector(self, requests: Sequence[RequestState], rows: int, drafted: bool) -> Callable[[], Outcome]:
        trees = self.trees.state.numpy().view(TREE)[: len(requests), 0] if drafted else None
        results = [
            cast(_RecordedRequest, request).verify(None if trees is None else trees[index])
            for index, request in enumerate(requests)
        ]
        return lambda: Outcome(results, trees)


class _RecordedDrafter(DraftModel):
    """Has a draft model's own proposers, so it reads and skips the text as one does."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self.decoder = cast(Any, SimpleNamespace(context=_CONTEXT))
        self.pool = _endless_pool(_ignore)
        self.bytes_per_pass = round(replay.machine.draft_share * _TARGET_BYTES)

    def run(self, inputs: list[SequenceInput]) -> int:
        rows = 0
        for sequence in inputs:
            rows += sequence.stop + len(sequence.outputs) - sequence.block_table.num_computed
            request = self._replay.requests[sequence.req_index]
            request.read = len(sequence.tokens)
            request.skipped = len(request.tokens) - request.read
        self._replay.target.mark_computed(inputs)
        self._pass([(sequence.req_index, 0) for sequence in inputs], rows)
        return rows

    def expand(self, rows: int) -> None:
        nodes = [(row.req_index, row.position - row.base) for row in self._replay.target.batch.read()]
        self._pass(nodes, max(len(nodes), paid_rows(self._replay.backend.buckets, rows).start))

    def _pass(self, nodes: list[tuple[int, int]], rows: int) -> None:
        """Proposes the recorded candidates for these nodes, each a request slot and a depth."""
        replay = self._replay
        assert replay.machine.drafter
        if not nodes:
            replay.spend(replay.machine.idle_share * replay.machine.drafter(1))
            return
        tokens = replay.target.trees.tokens.numpy()
        scores = replay.target.trees.scores.numpy()
        for row, (req_index, depth) in enumerate(nodes):
            request = replay.requests[req_index]
            top_k = request.answer.top_k(request.generated + depth, len(request.prompt) - request.skipped)
            tokens[row, : len(top_k)] = list(top_k)
            scores[row] = [*top_k.values(), *[-np.inf] * (scores.shape[1] - len(top_k))]
        replay.draft_passes.append(len(replay.requests[nodes[0][0]].tokens))
        replay.spend(replay.machine.drafter(rows))
