"""What the comparison asks of another engine, and how that engine's best setting is found."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Speeds(NamedTuple):
    """Both speeds are in tokens per second."""

    prompt: float
    answer: float  # This leaves the prefill out.


class Peer(Protocol):
    description: str
    fixed: Sequence[str]  # the settings that are always reported, "plain" first
    candidates: Sequence[str]  # the best of these is reported too

    def run(self, setting: str, prompt: list[int], tokens: int) -> Speeds:
        """Generates so many tokens, and ignores end tokens."""


def tune(peer: Peer, prompts: Sequence[list[int]], tokens: int) -> list[str]:
    """Returns the settings to report. After each prompt, the slowest candidate so far drops out."""
    left = list(peer.candidates)
    seconds: dict[str, float] = defaultdict(float)
    for prompt in prompts:
        if len(left) > 1:
            for setting in left:
                seconds[setting] += 1 / peer.run(setting, prompt, tokens).answer
            left = sorted(left, key=seconds.__getitem__)[:-1]
    return [*peer.fixed, *left[:1]]
