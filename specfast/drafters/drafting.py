"""Launches the drafting of a round: the drafter's passes, and the op that grows the trees between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from specfast.backends.base import Backend
from specfast.backends.state import NODES, ForwardBatch, Sampler
from specfast.backends.trees import MISS_LOGIT, MISS_STEPS, PRICES, TREE, DraftTrees, Growth, Shape
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.host_trees import Bounds, constrain
from specfast.drafters.translation import TreeTranslator, rankings_along
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Verified
from specfast.text.constraint import Constraint

_NO_TREE = Shape()
_FIELDS, _RANKED_DEPTH = len(Shape._fields), Shape._fields.index("ranked_depth")


@dataclass(slots=True)
class Draft:
    """Says what one request drafts in a round. The device fills these bounds in."""

    growth: Growth
    nodes: int
    depth: int
    guess: Sequence[int] = ()
    match: int = 0  # The guess follows an n-gram match of this length. With 0, it is a drafter's own.
    proposer: Proposer | None = None  # It has begun a tree,
    ranked_depth: int = 0  # which it can take this deep,
    passes: int = 1  # in so many passes,
    width: int = 1  # each of which but the first has at most this many rows.
    asks: bool = False  # With True, the host asks the proposer after each pass whether to go on.
    miss_logit: float = MISS_LOGIT  # This weighs the case that none of the proposer's candidates is right.
    keys: list[int] | None = None  # These are the translator's, which may go on to the next round meanwhile.

    @property
    def translator(self) -> TreeTranslator | None:
        return self.proposer.translator if self.proposer else None

    def own_tokens(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns the text of the target's tokens in those that the tree grows in."""
        return self.translator.to_drafter.convert(tokens) if self.translator and tokens else tokens

    def own_path(self, verified: Verified) -> tuple[Sequence[int], Sequence[int]]:
        """Returns a round's tokens as the drafter would have cut them, and the ranking before each, or -1."""
        if self.keys is None:
            return verified.tokens, verified.rankings
        tokens = self.own_tokens([token for token in verified.tokens if token >= 0])
        return tokens, rankings_along(tokens, self.keys)


class PassEnd(NamedTuple):
    """Marks the end of a pass."""

    mark: Any
    rows: int  # The pass had room for this many rows.
    start: Any = None  # Without this mark, it started where the pass before ended.


class Drafting:
    def __init__(
        self,
        backend: Backend,
        trees: DraftTrees,
        batch: ForwardBatch,
        sampler: Sampler,
        speculator: Speculator | None,
    ) -> None:
        self._queue, self._trees, self._speculator = backend.queue, trees, speculator
        self._grow, self._finish = (
            backend.capture(partial(backend.grow, trees, batch, sampler, last)) for last in (False, True)
        )

    def launch(
        self,
        drafts: Sequence[Draft | None],
        pass_ends: list[PassEnd] | None = None,
        constraints: Mapping[int, Constraint] = MappingProxyType({}),
    ) -> dict[int, bytes]:
        """Turns the staged plain batch into the target's, with a draft for each of its outputs.

        Nothing here waits for the device, unless a draft `asks`, has to be translated, or has a constraint.
        If `pass_ends` is given, it gets the passes. Returns the mask of each row that has a constraint.
        """
        ranking = {index: draft for index, draft in enumerate(drafts) if draft and draft.proposer}
        on_host = bool(constraints) or any(draft.translator for draft in ranking.values())
        last, passes = self._grow if on_host else self._finish, 0
        if ranking:
            passes = self._rank(drafts, ranking, last, pass_ends)
        else:
            self._upload_shapes(drafts, {})
            self._queue.flush()
            last()
        return self._rewrite(drafts, constraints, passes) if on_host else {}

    def _rank(
        self,
        drafts: Sequence[Draft | None],
        ranking: dict[int, Draft],
        last: Callable[[], None],
        pass_ends: list[PassEnd] | None,
    ) -> int:
        """Launches the drafter's passes, with `grow` between them and then `last`. Returns their number."""
        speculator, queue = self._speculator, self._queue
        assert speculator
        inputs = {
            index: draft.proposer.first_pass(
                draft.ranked_depth, min((draft.passes - 1) * draft.width, NODES - 1)
            )
            for index, draft in ranking.items()
            if draft.proposer
        }
        self._upload_shapes(drafts, inputs)
        rows = speculator.run(list(inputs.values()))
        asking = {index: draft.proposer for index, draft in ranking.items() if draft.asks and draft.proposer}
        firsts = {index: inputs[index].first for index in asking}
        for done in range(1, NODES):
            for index in [index for index in asking if asking[index].ends_chain(firsts[index], done)]:
                queue.upload(self._trees.shapes, [0], start=index * _FIELDS + _RANKED_DEPTH)
                del asking[index], ranking[index]
            widths = [draft.width for draft in ranking.values() if draft.passes > done]
            queue.flush()
            self._grow() if widths else last()
            if pass_ends is not None:
                pass_ends.append(PassEnd(queue.mark(), rows))
            if not widths:
                break
            if asking := {index: each for index, each in asking.items() if ranking[index].passes > done}:
                (state,) = queue.download(self._trees.state)()
                firsts = dict(enumerate(state.view(TREE)["first"][:, 0].tolist()))
            rows = sum(widths)
            speculator.expand(rows)
        return done

    def _rewrite(
        self, drafts: Sequence[Draft | None], constraints: Mapping[int, Constraint], passes: int
    ) -> dict[int, bytes]:
        """Has the host translate and constrain the finished trees, and then lays out the target's pass."""
        words, table = self._queue.download(self._trees.state[: len(drafts)], self._trees.prices)()
        prices = table.view(PRICES)[0]["nodes"]
        masks: dict[int, bytes] = {}
        first = 0
        for index, (draft, tree) in enumerate(zip(drafts, words.view(TREE)[:, 0], strict=True)):
            if draft and draft.nodes:
                bounds = Bounds(draft.nodes, draft.depth, prices if draft.growth == Growth.PRICED else None)
                if draft.translator:
                    draft.translator.translate(tree, passes, bounds)
                    draft.keys = draft.translator.keys
                if index in constraints:
                    masks.update(enumerate(constrain(tree, constraints[index], bounds), start=first))
            elif index in constraints:
                masks[first] = constraints[index].mask()
            first += 1 + int(tree["selected"])
        self._queue.upload(self._trees.state, words.ravel())
        self._queue.flush()
        self._finish()
        return masks

    def _upload_shapes(self, drafts: Sequence[Draft | None], inputs: dict[int, SequenceInput]) -> None:
        shapes: list[int] = []
        guesses: list[int] = []
        block, first = bool(self._speculator and self._speculator.single_pass), 0
        for index, draft in enumerate(drafts):
            if not draft or not draft.nodes:
                shapes += _NO_TREE
                continue
            own = inputs.get(index)
            ranked = (len(own.outputs) if block else 1) if own else 0
            guess = draft.own_tokens(draft.guess)[: draft.depth]
            shapes += Shape(
                growth=draft.growth,
                nodes=draft.nodes,
                depth=draft.depth,
                guess_start=len(guesses),
                guess_length=len(guess),
                match=draft.match,
                width=draft.width,
                draft_base=own.stop if own else 0,
                block=block,
                ranked_depth=draft.ranked_depth,
                most_passes=draft.passes,
                miss=int(draft.miss_logit * MISS_STEPS),
                ranked=ranked,
                fresh=ranked,
                first=first,
            )
            guesses += guess
            first += ranked
        self._queue.upload(self._trees.shapes, shapes)
        self._queue.upload(self._trees.guesses, guesses)

    def warm_up(self) -> None:
        self._queue.upload(self._trees.plain.table, [0, 0])
        self._queue.flush()
        self._grow()
        self._finish()
