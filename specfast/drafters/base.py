"""The two classes that a kind of drafter fills in: one for all requests, and one for each request.

Both speak in the target's token ids, whatever vocabulary the drafter has. A drafter only guesses, so
it cannot change the text. It only changes how many tokens a round gains.
"""

import math
from collections.abc import Generator, Sequence
from typing import TypeVar, cast

from specfast.runtime.kv_pool import BlockTable
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.tree import Draft

Path = tuple[int, ...]  # A node is named by the tokens from the root down to it. The root is ().
Ranking = dict[int, float]  # These are candidate tokens, best first, with their logits less the best one's.

Value = TypeVar("Value")
# Drafting is written for one request, as a generator. It yields the inputs that the drafter's model
# has to run and goes on once they have, so that the passes of all requests can be batched.
Drafting = Generator[list[SequenceInput], None, Value]


class Proposer:
    """Proposes tokens for one request. Only `propose` has no default."""

    first_pass_rows = 1  # The first pass of a round takes this many rows if the drafter has caught up.

    def __init__(self, request: RequestState) -> None:
        self.request = request

    def propose(self, paths: list[Path]) -> Drafting[list[list[Ranking]]]:
        """Returns, for each node, a list with the ranking of the tokens that may follow it.

        A round's first call gets the root. Later calls get children of nodes that have been ranked,
        and no more than MAX_DRAFT in all. A block drafter answers the root with a ranking for each
        depth, and its `begin` goes no deeper. An empty ranking means that there is no guess.
        """
        raise NotImplementedError

    def chain(self, length: int) -> Drafting[Draft]:
        """Returns a chain of at most `length` tokens."""
        path: Path = ()
        depth, rankings = self.begin(length), list[Ranking]()
        while len(path) < depth:
            rankings = rankings or list((yield from self.propose([path]))[0])
            if not (ranking := rankings.pop(0)):
                break
            path += (next(iter(ranking)),)
        return Draft.chain(list(path))

    def sync(self) -> None:
        """Takes note of the request's new tokens. It is called at the start of each round."""

    @property
    def pending_rows(self) -> int:
        """The rows that the first pass would take now, with the tokens that the drafter has not read."""
        return self.first_pass_rows

    def prefill_chunk(self, rows: int) -> SequenceInput | None:
        """Returns the next `rows` tokens to read, if the drafter is further behind than that."""
        return None

    def begin(self, depth: int, rows: float = math.inf) -> int:
        """Starts a tree whose first pass may take `rows` rows. Returns the depth that it can reach."""
        return depth

    def advance(self, accepted: int) -> None:
        """Ends a round in which `accepted` draft tokens were kept. The request already has them."""

    def release(self) -> None:
        """Frees the request's pages. After a preemption the proposer is used again."""


class Speculator:
    """Holds what all requests share, such as weights and a pool. Only `proposer` has no default."""

    runner: ModelRunner | None = None  # A drafter that is a language model of its own has one.
    block_size = 0  # A block drafter proposes this many tokens in one pass.
    bytes_per_pass = 0  # The planner's prior for the cost of a pass follows from the weights it reads.
    samples = False  # This says that its chains are drawn by the `propose` op, as rejection sampling needs.

    def proposer(self, request: RequestState, block_table: BlockTable) -> Proposer:
        """Returns the proposer for a new request. `block_table` is the request's in the target's pool."""
        raise NotImplementedError

    def run(self, inputs: list[SequenceInput]) -> None:
        """Runs one pass over what the proposers have yielded."""
        assert self.runner, "a drafter that yields inputs needs a runner, or a run method of its own"
        self.runner.run(inputs)

    @property
    def last_rows(self) -> int:
        """The rows of the last pass, or 0 if its time is no guide to the next one's."""
        return self.runner.last_rows if self.runner else 1

    def warm_up(self) -> None:
        """Compiles and captures every pass."""
        if self.runner:
            self.runner.warm_up()


def batched(each: Sequence[Drafting[Value]]) -> Drafting[list[Value]]:
    """Runs several requests' drafting side by side, and joins what they yield into shared passes."""
    results, running = {}, dict(enumerate(each))
    while running:
        inputs: list[SequenceInput] = []
        for index, drafting in list(running.items()):
            try:
                inputs += next(drafting)
            except StopIteration as done:
                results[index] = done.value
                del running[index]
        if inputs:
            yield inputs
    return [results[index] for index in range(len(each))]


def run_drafting(drafting: Drafting[Value], speculator: Speculator | None = None) -> Value:
    """Runs the passes that the drafting asks for, and returns its result."""
    while True:
        try:
            inputs = next(drafting)
        except StopIteration as done:
            return cast(Value, done.value)
        assert speculator
        speculator.run(inputs)
