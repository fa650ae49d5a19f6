"""Drafts a whole block in one pass of a DFlash model, which reads the target's hidden states.

Its context is the keys and values that it makes of those states. The target's own pass stores them
in a second cache behind the same page table, so they are committed, freed and recomputed with the
target's.
"""

import math

import torch
from torch import Tensor

from specfast.backends.state import NODES, Row, Step, write
from specfast.cache import Holding
from specfast.drafters.base import Candidates, Draft, Path, Ranking, Work, root_row
from specfast.models.decoder import Decoder, Weights
from specfast.models.dflash import BlockConfig, ContextWeights
from specfast.request import Request
from specfast.runner import Feed, Passes, Runner
from specfast.target import Target


class BlockModel:
    """What all requests share."""

    def __init__(
        self, config: BlockConfig, weights: Weights, context: ContextWeights, target: Target
    ) -> None:
        backend, step, own, pages = (
            target.decoder.backend,
            target.decoder.step,
            config.decoder,
            target.pool.cache,
        )
        self.config, self.pool, self._step = config, target.pool, step
        self.depth = config.size - 1  # that one pass guesses
        self._whole, self._causal = (Step(len(step.rows), len(step.drafts), backend.device) for _ in range(2))
        self._whole.drafts.fill_(config.mask_token)
        sights = [self._causal if causal else self._whole for causal in config.causal]
        self.decoder = decoder = Decoder(
            own, weights, backend, self._whole, target.decoder.context + NODES, sights
        )
        self.candidates = candidates = Candidates(backend, step, target.sampler)
        cache = backend.new_cache(own.layers, own.kv_heads, own.head_dim, pages.keys.shape[2], pages.table)
        buffers = [
            torch.empty(len(step.rows), width, dtype=backend.dtype, device=backend.device)
            for width in (*[own.hidden] * 3, 2 * own.kv_heads * own.head_dim)
        ]

        def verify(rows: int) -> None:
            total, term, normed, entries = (buffer[:rows] for buffer in buffers)
            first = config.taps.index(min(config.taps))

            def tap(number: int, hidden: Tensor) -> None:
                for index, weight in enumerate(context.features):
                    if config.taps[index] == number:
                        backend.linear(hidden, weight, total if index == first else term, step.count)
                        backend.add_norm(
                            total, None if index == first else term, context.norm, normed, step.count
                        )

            target.ops(rows, tap)
            for index, weight in enumerate(context.keys_and_values):
                backend.linear(normed, weight, entries, step.count)
                backend.rope_store(entries, decoder.rope, cache, index, step, weights.layers[index].head_norm)
            backend.commit(cache, step)

        self.verifier = Runner(target.decoder, target.pool, verify)
        self._passes = Passes(
            backend, lambda rows: candidates.propose(decoder.forward(cache, rows)), len(step.chosen)
        )
        self.last_rows = 0  # as a runner's

    def drafter(self, request: Request, holding: Holding) -> "BlockDrafter":
        return BlockDrafter(self, request, holding)

    def run(self, feeds: list[Feed]) -> None:
        """Each feed is a chain. Ranks the tokens after its root, and leaves the best in the step's drafts.

        Node j of the block predicts its own token. So the anchors go last, without logits, and the
        others' logits serve as those of a chain's nodes 0, 1, ...
        """
        ranked: list[Row] = []
        for feed in feeds:
            feed.first, rows = len(ranked), feed.outputs
            ranked += rows[:-1]
            self.pool.reserve(feed.holding, feed.stop + len(rows), feed.lane)
            # Penalties must not count stale drafts.
            write(self._step.drafts[feed.lane], [self.config.mask_token] * (len(rows) - 1))
        causal = [feed.outputs for feed in feeds]
        whole = [[row._replace(ancestors=rows[-1].ancestors) for row in rows] for rows in causal]
        for step, blocks in ((self._causal, causal), (self._whole, whole)):
            step.write([mask for rows in blocks for mask in rows[1:]], [rows[0] for rows in blocks])
        self._step.write(ranked)
        count = len(ranked) + len(feeds)
        self.last_rows = count if self._passes.run(count) else 0

    def warm_up(self) -> None:
        self.verifier.warm_up()
        self._whole.write([])
        self._causal.write([])
        self._passes.warm_up()


class BlockDrafter:
    def __init__(self, model: BlockModel, request: Request, holding: Holding) -> None:
        """`holding` is the target's."""
        self._model, self._request, self._holding = model, request, holding
        self.usual_rows = model.config.size

    @property
    def last_rows(self) -> int:
        return self._model.last_rows

    def chain(self, length: int) -> Work[Draft]:
        yield [self._block(length)]
        return Draft(list(range(length)), [])

    def _block(self, length: int) -> Feed:
        tokens = self._request.tokens
        root = root_row(tokens[-1], len(tokens) - 1, len(tokens), self._request.lane)
        return Feed.of(self._holding, tokens, Draft.chain([0] * length).rows(root))

    def behind(self) -> int:
        return self.usual_rows

    def begin(self, depth: int, rows: float = math.inf) -> int:
        return min(depth, self.usual_rows - 1)

    def rank(self, paths: list[Path]) -> Work[list[list[Ranking]]]:
        """Only the root ever needs it, as it gets candidates for the whole depth."""
        yield [feed := self._block(depth := self.usual_rows - 1)]
        return [self._model.candidates.rankings(feed.first, depth, self._request.settings.temperature)]

    def advance(self, accepted: int) -> None:
        """The target's pass has stored the new context."""

    def release(self) -> None:
        """The pages are the target's."""
