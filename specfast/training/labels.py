"""Makes training examples for an acceptance head, by the recipe of SpecDec++."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from specfast.runtime.model_runner import ModelRunner

_TRUE_TOKENS = 0.15  # This share of the draft model's input is the target's own answer.


class Examples(NamedTuple):
    hidden: Tensor  # These are the draft model's states, in bfloat16, on reading tokens that it drew.
    probabilities: Tensor  # The target would have accepted each of those tokens with this probability.


def _distributions(model: ModelRunner, text: list[int], start: int, temperature: float) -> Iterator[Tensor]:
    """Yields the model's distributions for the tokens from `start` on, a few positions at a time."""
    for first, stop in model.teacher_force(text[:-1], start - 1):
        logits = model.decoder.logits[: stop - first].cpu()
        if temperature:
            yield ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        else:
            yield torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1)


def examples(
    target: ModelRunner,
    draft: ModelRunner,
    text: list[int],
    start: int,
    temperature: float,
    draws: int,
    random: torch.Generator,
) -> Examples:
    """Has the draft model draw `draws` tokens at each position of the answer, which begins at `start`."""
    drawn_tokens = []
    ratios = []
    both = (_distributions(model, text, start, temperature) for model in (target, draft))
    for p, q in zip(*both, strict=True):
        drawn_tokens.append(torch.multinomial(q.nan_to_num(1), draws, replacement=True, generator=random))
        ratios.append(p.gather(1, drawn_tokens[-1]) / q.gather(1, drawn_tokens[-1]))
    hidden = []
    probabilities = []
    for drawn, ratio in zip(torch.cat(drawn_tokens).T, torch.cat(ratios).T, strict=True):
        judged = torch.rand(len(drawn), generator=random) >= _TRUE_TOKENS
        mixed = text[:start] + torch.where(judged, drawn, torch.tensor(text[start:])).tolist()
        states = [
            draft.decoder.hidden[: stop - first].to("cpu", torch.bfloat16, copy=True)
            for first, stop in draft.teacher_force(mixed, start)
        ]
        hidden.append(torch.cat(states)[judged])
        probabilities.append(ratio[judged].clamp(max=1))
    return Examples(torch.cat(hidden), torch.cat(probabilities))
