"""Fits an acceptance head to its examples."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.checkpoint.acceptance_head import Head
from specfast.training.labels import Examples
from specfast.utils.progress import with_progress

_REJECTION_WEIGHT = 6  # This is the paper's. A rejection is rarer and costlier than an acceptance.
_BATCH = 128
_RATE = 0.01  # The learning rate is this over the length of a hidden state.


def _loss(logits: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sum of the weighted cross-entropy, and the sum of the weights."""
    weights = torch.stack([_REJECTION_WEIGHT * (1 - probabilities), probabilities], dim=1)
    return -(weights * logits.log_softmax(1)).sum(), weights.sum()


def forward(head: Head, hidden: Tensor) -> Tensor:
    x = hidden.to(head.output[0])
    if head.block:
        for _ in range(head.blocks):
            x = x + F.silu(F.linear(x, *head.block))
    return F.linear(x, *head.output)


def constant(examples: Examples) -> Head:
    """Returns the best head that ignores its input."""
    accepted = examples.probabilities.mean().clamp(1e-4, 1 - 1e-4)
    bias = torch.stack([_REJECTION_WEIGHT * (1 - accepted), accepted]).log()
    return Head(0, None, (torch.zeros(2, examples.hidden.shape[1], dtype=torch.float32), bias))


def loss(head: Head, examples: Examples) -> float:
    batches = zip(*(part.split(_BATCH) for part in examples), strict=True)
    sums = torch.tensor(
        [_loss(forward(head, hidden), probabilities) for hidden, probabilities in batches]
    ).sum(0)
    return float(sums[0] / sums[1])


def fit(
    examples: Examples,
    blocks: int,
    epochs: int,
    device: torch.device,
    random: torch.Generator,
) -> Head:
    count, width = examples.hidden.shape
    start = [*constant(examples).output, torch.zeros(width, width), torch.zeros(width)]
    weights = [each.to(device, torch.float32).requires_grad_() for each in start]

    def head(tensors: list[Tensor]) -> Head:
        return Head(blocks, (tensors[2], tensors[3]) if blocks else None, (tensors[0], tensors[1]))

    batches = [
        batch for _ in range(epochs) for batch in torch.randperm(count, generator=random).split(_BATCH)
    ]
    length = float(examples.hidden[batches[0]].float().norm(dim=1).mean())
    optimizer = torch.optim.AdamW(weights, lr=_RATE / max(length, 1))
    cosine = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: math.cos(step / len(batches) * math.pi / 2) ** 2
    )
    for batch in with_progress(batches, what="training"):
        total, weight = _loss(
            forward(head(weights), examples.hidden[batch]), examples.probabilities[batch].to(device)
        )
        optimizer.zero_grad()
        (total / weight).backward()
        optimizer.step()
        cosine.step()
    return head([each.detach().cpu() for each in weights])
