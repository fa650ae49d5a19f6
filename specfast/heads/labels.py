"""Training examples for an acceptance head, by the recipe of SpecDec++."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from specfast.drafters.model import DraftModel
from specfast.target import Target

_TRUE_TOKENS = 0.15  # the share of the draft model's input that is the target's own answer


class Examples(NamedTuple):
    hidden: Tensor  # bfloat16 [n, hidden]: the draft model's state on reading a token that it drew
    chances: Tensor  # [n]: that the target would have accepted the token


def _distributions(
    model: Target | DraftModel, text: list[int], start: int, temperature: float
) -> Iterator[Tensor]:
    """Of the tokens from `start` on, each given the true ones before it, a few at a time."""
    for first, stop in model.runner.sweep(text[:-1], start - 1):
        logits = model.decoder.logits[: stop - first].cpu()
        if temperature:
            yield ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        else:
            yield torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1)


def examples(
    target: Target,
    draft: DraftModel,
    text: list[int],
    start: int,
    temperature: float,
    draws: int,
    random: torch.Generator,
) -> Examples:
    """The target's answer begins at `start`. The draft model draws for each of its tokens, `draws` times."""
    guesses, ratios = [], []
    both = (_distributions(model, text, start, temperature) for model in (target, draft))
    for p, q in zip(*both, strict=True):
        guesses.append(torch.multinomial(q.nan_to_num(1), draws, replacement=True, generator=random))
        ratios.append(p.gather(1, guesses[-1]) / q.gather(1, guesses[-1]))
    hidden, chances = [], []
    for drawn, ratio in zip(torch.cat(guesses).T, torch.cat(ratios).T, strict=True):
        judged = torch.rand(len(drawn), generator=random) >= _TRUE_TOKENS
        mixed = text[:start] + torch.where(judged, drawn, torch.tensor(text[start:])).tolist()
        states = [
            draft.decoder.hidden[: stop - first].to("cpu", torch.bfloat16, copy=True)
            for first, stop in draft.runner.sweep(mixed, start)
        ]
        hidden.append(torch.cat(states)[judged])
        chances.append(ratio[judged].clamp(max=1))
    return Examples(torch.cat(hidden), torch.cat(chances))
