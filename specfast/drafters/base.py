"""A draft, and what a drafter has to offer."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar, cast

import torch

from specfast.backends.base import Backend
from specfast.backends.state import Row, Sampler, Step, read
from specfast.runner import Feed

_CANDIDATES = 8  # children that a drafter can give a node

Value = TypeVar("Value")
# Drafting is written for one sequence, as a generator. It yields what it wants fed to the drafter's
# model and goes on once that has run, so the passes of all sequences can be joined.
Work = Generator[list[Feed], None, Value]


def together(works: Sequence[Work[Value]]) -> Work[list[Value]]:
    results, running = {}, dict(enumerate(works))
    while running:
        feeds: list[Feed] = []
        for index, work in list(running.items()):
            try:
                feeds += next(work)
            except StopIteration as done:
                results[index] = done.value
                del running[index]
        if feeds:
            yield feeds
    return [results[index] for index in range(len(works))]


def finish(work: Work[Value], run: Callable[[list[Feed]], object] | None = None) -> Value:
    """`run` feeds the drafter's model, if there is one."""
    while True:
        try:
            feeds = next(work)
        except StopIteration as done:
            return cast(Value, done.value)
        assert run
        run(feeds)


def root_row(token: int, position: int, draws_at: int, lane: int = 0) -> Row:
    return Row(token, lane, position, position, draws_at=draws_at)


def child_row(parent: Row, node: int) -> Row:
    return Row(
        0,
        parent.lane,
        parent.position + 1,
        parent.base,
        node,
        parent.ancestors | 1 << node,
        parent.draws_at + 1,
    )


@dataclass(frozen=True)
class Draft:
    """A tree of guesses. Node 0 is the last committed token; the lists start at node 1."""

    parents: list[int]  # a parent comes before its children
    tokens: list[int]  # empty where the drafter has left them in Step.drafts

    @classmethod
    def chain(cls, tokens: list[int]) -> "Draft":
        return cls(list(range(len(tokens))), tokens)

    def rows(self, root: Row) -> list[Row]:
        rows = [root]
        for node, parent in enumerate(self.parents, start=1):
            rows.append(child_row(rows[parent], node))
        return rows


NO_DRAFT = Draft([], [])


Path = tuple[int, ...]  # the tokens from the root, which is (), down to a node
Ranking = dict[int, float]  # candidates for a token, best first, with their logits less the best one's


class Candidates:
    """Where a drafter's pass leaves its best tokens for each row."""

    def __init__(self, backend: Backend, step: Step, sampler: Sampler) -> None:
        shape, device = (len(step.chosen), _CANDIDATES), backend.device
        self.tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self.scores = torch.zeros(shape, dtype=torch.float32, device=device)
        self.propose = partial(
            backend.propose, step=step, sampler=sampler, tokens=self.tokens, scores=self.scores
        )

    def rankings(self, first: int, count: int, temperature: float) -> list[Ranking]:
        """The target adds the same noise as the drafter, so a lead counts after the noise."""
        rows = slice(first, first + count)
        return [
            {
                token: (score - scores[0]) * (temperature or 1)
                for token, score in zip(ids, scores, strict=True)
                if score > -math.inf
            }
            for ids, scores in zip(*read(self.tokens[rows], self.scores[rows]), strict=True)
        ]


class Ranker(Protocol):
    """A model's guesses for one request, whose growing list of tokens it was given at the start."""

    usual_rows: int  # of a round's first pass

    @property
    def last_rows(self) -> int:
        """Of the last pass, over all sequences, or 0 if its time says nothing about the next one's."""

    def behind(self) -> int:
        """The rows that a round's first pass would take now."""

    def begin(self, depth: int, rows: float = math.inf) -> int:
        """Starts a tree whose first pass takes at most so many rows. Returns the depth that it can reach."""

    def rank(self, paths: list[Path]) -> Work[list[list[Ranking]]]:
        """One pass. For each node, the candidates for the next token, and perhaps for later ones.

        The first pass gets the root. Others get children of nodes that have been ranked, and no
        more than MAX_DRAFT in all.
        """

    def chain(self, length: int) -> Work[Draft]:
        """At most `length` tokens in a row."""

    def advance(self, accepted: int) -> None:
        """Ends a round, in which so many draft tokens were accepted."""

    def release(self) -> None:
        """Gives back its pages, and computes them again if it is used further."""
