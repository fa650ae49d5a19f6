"""Acceptance heads (SpecDec++, arXiv 2405.19715), which end a draft model's chain."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specfast.backends.base import Weight
from specfast.backends.formats import FLOAT32
from specfast.checkpoint.acceptance_head import Head, load
from specfast.errors import SettingError
from specfast.models.decoder import Decoder
from specfast.runtime.model_runner import ModelRunner
from specfast.settings import HeadSettings


@dataclass(frozen=True)
class AcceptanceHead(HeadSettings):
    """A value for `speculate` that drafts a chain until a trained head expects a rejection in it.

    Args:
        path_or_hub_id: The head, which is read at once.
        stop_threshold: Stop once the probability of a rejection so far exceeds this. With None, stop
            once the last token judged is more likely rejected than not.
        bound: The fewest and the most tokens to draft.
    """

    _head: Head = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "_head", load(self.path_or_hub_id))


def check_head(setting: AcceptanceHead, draft_model: ModelRunner | None) -> None:
    """Raises a SettingError unless the head fits the draft model."""
    if draft_model is None:
        raise SettingError(
            "an AcceptanceHead needs the draft model that it was trained for as draft,"
            " with the target's tokenizer"
        )
    if setting._head.hidden != (hidden := draft_model.decoder.config.hidden):
        raise SettingError(
            f"the head {setting.path_or_hub_id} was trained for another draft model: its"
            f" hidden_size is {setting._head.hidden}, not {hidden}"
        )


class HeadRunner:
    """Runs acceptance heads on a draft model's last hidden state."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._one = torch.ones(1, dtype=torch.int64, device=decoder.backend.device)
        self._packed: WeakKeyDictionary[Head, list[Weight]] = WeakKeyDictionary()

    def run(self, setting: AcceptanceHead, row: int) -> Tensor:
        """Returns the logits of rejection and acceptance for a row, and overwrites its hidden state."""
        return self._run(setting._head, row)

    def warm_up(self) -> None:
        """Runs a head of zeros, whose kernels serve any head that a request brings."""
        hidden = self._decoder.config.hidden
        block, output = ((torch.zeros(channels, hidden), torch.zeros(channels)) for channels in (hidden, 2))
        self._run(Head(1, block, output), 0)

    def _run(self, head: Head, row: int) -> Tensor:
        ops = self._decoder.backend
        x = self._decoder.hidden[row : row + 1]
        term = self._decoder.work.buffer("a head's block", head.hidden, rows=1)
        logits = self._decoder.work.buffer("a head's logits", 2, torch.float32, rows=1)
        if head not in self._packed:
            layers = filter(None, (head.block, head.output))
            self._packed[head] = [ops.pack([weight], FLOAT32, bias[None]) for weight, bias in layers]
        for _ in range(head.blocks):
            ops.linear(x, self._packed[head][0], term, self._one, "silu")
            ops.add_norm(x, term, None, x, self._one)
        ops.linear(x, self._packed[head][-1], logits, self._one)
        return logits[0]
