"""Drafts with a smaller model that shares the target's tokenizer."""

import math
from collections.abc import Iterator

from specfast.backends.state import Row, Sampler, read, write
from specfast.cache import Holding, PagePool
from specfast.drafters.base import Candidates, Draft, Path, Ranking, Work, child_row, root_row
from specfast.heads.judge import Judge
from specfast.models.decoder import Decoder
from specfast.request import Request
from specfast.runner import Feed, Runner
from specfast.settings import AcceptanceHead

_SINK = 4  # first tokens that the draft model always sees, as its attention leans on them


class DraftModel:
    """What all requests share: the weights, the pool and the captured pass."""

    verifier = None  # the target's own runner will do
    depth = 1  # that one pass guesses

    def __init__(self, decoder: Decoder, pool: PagePool, sampler: Sampler) -> None:
        self.decoder, self.pool, self.judge = decoder, pool, Judge(decoder)
        self.candidates = candidates = Candidates(decoder.backend, decoder.step, sampler)
        self.runner = Runner(
            decoder, pool, lambda rows: candidates.propose(decoder.forward(pool.cache, rows))
        )

    def drafter(self, request: Request, holding: Holding) -> "ModelDrafter":
        return ModelDrafter(self, request)

    def run(self, feeds: list[Feed]) -> None:
        self.runner.feed(feeds)

    def warm_up(self) -> None:
        self.runner.warm_up()


class ModelDrafter:
    usual_rows = 2

    def __init__(self, model: DraftModel, request: Request) -> None:
        self._model, self._request, self._holding = model, request, Holding()
        self._seen: list[int] = []  # the text as the draft model gets it, perhaps with gaps
        self._taken = 0  # how much of the text that covers
        self._fed: dict[Path, Row] = {}  # this round's tree
        self._in_place = 0  # nodes of this round's chain that are in the cache

    @property
    def last_rows(self) -> int:
        return self._model.runner.last_rows

    def chain(self, length: int) -> Work[Draft]:
        """Each pass leaves its token where the next one reads it; the host reads nothing."""
        for feed in self._steps(length):
            yield [feed]
        return Draft(list(range(self._in_place + 1)), [])

    def judged_chain(self, head: AcceptanceHead, length: int) -> Work[Draft]:
        """SpecDec++'s rule. A token is judged by the pass that reads it, so the last one never is."""
        model, chance = self._model, 1.0
        for drafted, feed in enumerate(self._steps(length), start=1):
            yield [feed]
            (token,), (no, yes) = read(model.candidates.tokens[feed.first, :1], model.judge(head, feed.first))
            risky = False
            if drafted > 1:
                chance *= (1 + math.tanh((yes - no) / 2)) / 2
                risky = no > yes if head.stop_threshold is None else 1 - chance > head.stop_threshold
            if token in self._request.end_tokens or (risky and drafted >= head.bound[0]):
                break
        return Draft(list(range(drafted)), [])

    def _steps(self, length: int) -> Iterator[Feed]:
        """What to feed for each token of a chain."""
        length, row = self.begin(length), self._root()
        for node in range(length):
            self._in_place = node
            yield Feed.of(self._holding, self._seen, [row])
            row = child_row(row, node + 1)

    def behind(self) -> int:
        self._seen += self._request.tokens[self._taken :]
        self._taken = len(self._request.tokens)
        self._model.pool.adopt(self._holding, self._seen, len(self._seen) - 1)
        return len(self._seen) - self._holding.length

    def read_ahead(self, rows: int) -> Feed | None:
        """So many rows of the text, if it lacks more than that and has room for all."""
        if self.behind() <= rows or len(self._seen) > self._model.decoder.context:
            return None
        return Feed(self._holding, self._seen, [], self._request.lane, self._holding.length + rows)

    def begin(self, depth: int, rows: float = math.inf) -> int:
        """Skips what it may not catch up on, and starts afresh once it may see twice as much."""
        tokens, context, holding = self._request.tokens, self._model.decoder.context, self._holding
        self.behind()
        if 2 * len(self._seen) <= min(len(tokens), rows) and len(tokens) < context:
            self._start_afresh(list(tokens))
        if self.behind() > rows:
            kept = max(holding.length, min(_SINK, int(rows) - 1))
            del self._seen[kept : kept + self.behind() - int(rows)]
        if len(self._seen) + depth - 1 > context:
            depth = min(depth, max(context // 2, 1))
        if len(self._seen) + depth - 1 > context:
            self._start_afresh(self._seen[-((context + 1) // 2) :])
        return depth

    def _start_afresh(self, text: list[int]) -> None:
        self._model.pool.release(self._holding)
        self._seen = text

    def _root(self) -> Row:
        return root_row(self._seen[-1], len(self._seen) - 1, self._taken, self._request.lane)

    def rank(self, paths: list[Path]) -> Work[list[list[Ranking]]]:
        model, fed = self._model, self._fed
        for path in paths:
            fed[path] = child_row(fed[path[:-1]], len(fed)) if path else self._root()
        if len(fed) > 1:
            write(model.decoder.step.drafts[self._request.lane], [path[-1] for path in fed if path], start=1)
        yield [feed := Feed.of(self._holding, self._seen, [fed[path] for path in paths])]
        rankings = model.candidates.rankings(feed.first, len(paths), self._request.settings.temperature)
        return [[each] for each in rankings]

    def advance(self, accepted: int) -> None:
        """Keeps the accepted nodes that already lie where their positions are."""
        gained, kept = tuple(self._request.tokens[self._taken : self._taken + accepted]), 0
        while kept < accepted and (row := self._fed.get(gained[: kept + 1])) and row.node == kept + 1:
            kept += 1
        self._holding.length += max(kept, min(accepted, self._in_place))
        self._fed, self._in_place = {}, 0

    def release(self) -> None:
        self._fed, self._in_place = {}, 0
        self._model.pool.release(self._holding)
