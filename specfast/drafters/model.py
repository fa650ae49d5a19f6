"""Drafts with a smaller model that shares the target's tokenizer."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from specfast.backends.state import NODES, Row, Sampler, read, write
from specfast.cache import LANE, Holding, PagePool
from specfast.drafters.base import Draft, child_row, root_row
from specfast.models.decoder import Decoder
from specfast.runner import Runner

_CANDIDATES = 8  # children that a node can have
_COVERAGE = 0.95  # the chance that the target's token is among them


class DraftModel:
    """What all requests share: the weights, the pool and the captured pass."""

    def __init__(self, decoder: Decoder, pool: PagePool, sampler: Sampler) -> None:
        self.decoder, self.pool = decoder, pool
        shape, device = (len(decoder.logits), _CANDIDATES), decoder.backend.device
        self.tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self.scores = torch.zeros(shape, dtype=torch.float32, device=device)
        propose = partial(
            decoder.backend.propose,
            step=decoder.step,
            sampler=sampler,
            tokens=self.tokens,
            scores=self.scores,
        )
        self.runner = Runner(decoder, pool, propose)


@dataclass(eq=False)
class _Node:
    token: int
    parent: "_Node | None"
    chance: float  # that the path to here is accepted
    depth: int
    row: Row | None = None  # once the draft model has been fed the node


class ModelDrafter:
    def __init__(self, model: DraftModel, tokens: list[int], temperature: float) -> None:
        self._model, self._tokens, self._temperature = model, tokens, temperature
        self._holding = Holding()
        self._start = 0  # the first token that the draft model sees
        self._in_place = 0  # the last draft's leading nodes that its cache holds as a plain sequence

    def chain(self, length: int) -> Draft:
        """Each pass leaves its token where the next one reads it; the host reads nothing."""
        window, row, length = self._begin(length)
        for node in range(1, length + 1):
            self._model.runner.run(self._holding, window, [row])
            row = child_row(row, node)
        self._in_place = length - 1
        return Draft(list(range(length)), [])

    def tree(self, nodes: int, depth: int, worth_a_pass: float = 0, worth_a_row: float = 0) -> Draft:
        """Grows the likeliest tree, best first.

        A pass is made only for a node with a chance above `worth_a_pass`, and a node is kept only
        with a chance above `worth_a_row`.
        """
        window, row, depth = self._begin(depth)
        root = _Node(row.token, None, 1.0, 0, row)
        width = -(-nodes // 4)
        fed: list[_Node] = []
        best: list[_Node] = []
        batch, rows = [root], [row]
        while batch:
            self._model.runner.run(self._holding, window, rows)
            best = sorted(best + self._children(batch, worth_a_row), key=lambda node: -node.chance)[:nodes]
            # The last of a full tree could only have children that are less likely still.
            batch = [node for node in best[: nodes - 1] if not node.row and node.depth < depth]
            batch = (
                batch[: min(width, NODES - 1 - len(fed))] if batch and batch[0].chance > worth_a_pass else []
            )
            rows = []
            for node in batch:
                assert node.parent and node.parent.row
                fed.append(node)
                node.row = child_row(node.parent.row, len(fed))
                rows.append(node.row)
            if batch:
                write(self._model.decoder.step.drafts[LANE], [node.token for node in fed], start=1)
        return self._number(root, fed, best)

    def _number(self, root: _Node, fed: list[_Node], best: list[_Node]) -> Draft:
        order = [root, *(node for node in fed if node in best), *(node for node in best if not node.row)]
        for index, node in enumerate(order):
            if not node.row or not node.row.node == node.depth == index:
                break
            self._in_place = index
        numbers: dict[_Node | None, int] = {node: index for index, node in enumerate(order)}
        return Draft([numbers[node.parent] for node in order[1:]], [node.token for node in order[1:]])

    def _children(self, batch: list[_Node], floor: float) -> list[_Node]:
        """Estimates each candidate's chance from its lead over the others.

        The target adds the same noise as the drafter, so a lead counts after the noise, and in
        units of logits whatever the temperature.
        """
        tokens, scores = read(self._model.tokens[: len(batch)], self._model.scores[: len(batch)])
        scale = self._temperature or 1
        children = []
        for parent, ids, ranked in zip(batch, tokens, scores, strict=True):
            odds = [math.exp(scale * (score - ranked[0])) for score in ranked]
            share = parent.chance * _COVERAGE / sum(odds)
            children += [
                _Node(token, parent, share * odd, parent.depth + 1)
                for token, odd in zip(ids, odds, strict=True)
                if share * odd > floor
            ]
        return children

    def _begin(self, depth: int) -> tuple[list[int], Row, int]:
        """The tokens that the draft model sees, its root, and the depth that it has room for.

        When they outgrow its context, it starts again on the most recent half.
        """
        context = self._model.decoder.context
        depth = min(depth, max(context // 2, 1)) if len(self._tokens) + depth - 1 > context else depth
        if len(self._tokens) - self._start + depth - 1 > context:
            self._start = len(self._tokens) - (context + 1) // 2
            self._holding.length = 0
        window = self._tokens[self._start :] if self._start else self._tokens
        return window, root_row(window[-1], len(window) - 1, draws_at=len(self._tokens)), depth

    def advance(self, path: list[int]) -> None:
        self._holding.length += sum(
            node == depth <= self._in_place for depth, node in enumerate(path) if depth
        )
        self._in_place = 0

    def close(self) -> None:
        self._model.pool.release(self._holding)
