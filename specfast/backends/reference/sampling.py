"""The reference back end's sampling ops, written for clarity: a sort here, a Python loop there."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.backends.noise import Stream, gumbel, uniform
from specfast.backends.state import INVALID, OFF_PATH, ForwardBatch, Row, Sampler, SamplingParams


class _Distribution:
    """Applies a request's sampling parameters to one row of logits."""

    def __init__(
        self,
        logits: Tensor,
        row: Row,
        batch: ForwardBatch,
        sampler: Sampler,
        target_ids: Tensor | None = None,
    ) -> None:
        self.settings = settings = SamplingParams(*sampler.settings[row.req_index].tolist())
        self.key = int(sampler.seeds[row.req_index]), row.noise_position
        self.uses_rejection = bool(settings.rejection and settings.temperature)

        self._ids = (
            torch.arange(sampler.bias.shape[1], device=logits.device) if target_ids is None else target_ids
        )
        seen, bias = (each[row.req_index, self._ids] for each in (sampler.seen, sampler.bias))
        for node in range(1, row.node + 1):
            if row.ancestors >> node & 1:
                seen[batch.drafts[row.req_index, node]] += 2
        x = F.pad(logits, (0, len(seen) - len(logits)), value=-math.inf) + bias
        x = torch.where(seen > 0, torch.where(x > 0, x / settings.repetition, x * settings.repetition), x)
        x = x - torch.where(seen > 1, (seen >> 1) * settings.frequency + settings.presence, 0)

        self.valid = bool(x.max().isfinite())
        if not self.valid:
            x = torch.full_like(x, -math.inf)
            x[0] = 0
        self.scores = self._filter(x) if settings.temperature else x

    def _filter(self, x: Tensor) -> Tensor:
        ranked, order = ((x - x.max()) / self.settings.temperature).sort(descending=True, stable=True)
        if self.settings.top_k:
            ranked[int(self.settings.top_k) :] = -math.inf
        if 0 < self.settings.top_p < 1:
            # A float32 sum loses the long tail, and Apple's GPUs have no float64.
            mass = ranked.cpu().double().softmax(0).cumsum(0)
            ranked[int((mass < self.settings.top_p).sum()) + 1 :] = -math.inf
        if self.settings.min_p:
            ranked[ranked < math.log(self.settings.min_p)] = -math.inf
        return torch.empty_like(x).scatter(0, order, ranked)

    def with_noise(self, stream: Stream) -> Tensor:
        if not self.settings.temperature:
            return self.scores
        return (
            self.scores + gumbel(*self.key, stream, int(self._ids.max()) + 1, self.scores.device)[self._ids]
        )


def _rank(x: Tensor, tokens: Tensor, scores: Tensor) -> None:
    best, order = F.pad(x, (0, len(tokens)), value=-math.inf).sort(descending=True, stable=True)
    scores.copy_(best[: len(tokens)])
    tokens.copy_(order[: len(tokens)].masked_fill(scores == -math.inf, 0))


def _ratio_test(target: _Distribution, q: Tensor, token: int) -> int:
    """Returns the drafted token with probability min(1, p / q), and else a draw from max(0, p - q)."""
    p = target.scores.softmax(0)
    if uniform(*target.key, Stream.TEST, 1, p.device) * q[token] < p[token]:
        return token
    if (p > q).any():
        target.scores = (p - q).clamp(min=0).log()
    return int(target.with_noise(Stream.REDRAW).argmax())


def _masked(logits: Tensor, sampler: Sampler, r: int) -> Tensor:
    if (index := int(sampler.mask_rows[r])) < 0:
        return logits
    ids = torch.arange(len(logits), device=logits.device)
    return logits.masked_fill(sampler.masks[index, ids // 32] >> ids % 32 & 1 == 0, -math.inf)


class SamplingOps:
    def propose(
        self,
        logits: Tensor,
        batch: ForwardBatch,
        sampler: Sampler,
        tokens: Tensor,
        scores: Tensor,
        target_ids: Tensor | None = None,
    ) -> None:
        rows = batch.read()[: int(batch.outputs)]
        for r, row in enumerate(rows):
            q = _Distribution(logits[r], row, batch, sampler, target_ids)
            _rank(q.with_noise(Stream.PROPOSAL if q.uses_rejection else Stream.DRAW), tokens[r], scores[r])
            if q.uses_rejection:
                sampler.proposals[row.req_index][row.node] = q.scores.softmax(0)

    def accept(self, logits: Tensor, batch: ForwardBatch, sampler: Sampler) -> None:
        rows = batch.read()[: int(batch.outputs)]
        drafts = batch.drafts.tolist()
        batch.chosen[: len(rows)] = OFF_PATH
        reached = {r for r, row in enumerate(rows) if row.node == 0}
        for r, row in enumerate(rows):
            if r not in reached:
                continue
            p = _Distribution(_masked(logits[r], sampler, r), row, batch, sampler)
            children = [
                (drafts[row.req_index][other.node], c)
                for c, other in enumerate(rows)
                if other.req_index == row.req_index and other.ancestors ^ row.ancestors == 1 << other.node
            ]
            if not p.valid:
                token = INVALID
            elif p.uses_rejection and children:
                token = _ratio_test(p, sampler.proposals[row.req_index][row.node], children[0][0])
            else:
                token = int(p.with_noise(Stream.DRAW).argmax())
            batch.chosen[r] = token
            reached.update([c for drafted, c in children if drafted == token][:1])
        for row, token in zip(rows, batch.chosen.tolist(), strict=False):
            if token >= 0:
                sampler.seen[row.req_index, token] += 2

    def logprobs(self, logits: Tensor, batch: ForwardBatch, tokens: Tensor, values: Tensor) -> None:
        for r, token in enumerate(batch.chosen[: int(batch.outputs)].tolist()):
            if token >= 0:
                _rank(logits[r], tokens[r], values[r, 1:])
                values[r, 0] = logits[r, token]
                values[r] -= logits[r].logsumexp(0)
