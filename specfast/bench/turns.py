"""Answers prompts under several settings in turn, and sums their statistics up."""

import warnings
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from specfast.bench.hardware import Bandwidth, bytes_per_pass
from specfast.engine.core import EngineCore
from specfast.errors import PromptError, SpecfastError
from specfast.results import Stats
from specfast.text.prompt_files import Conversation
from specfast.utils.progress import with_progress

PLAIN = "0"  # This is --speculate's value for plain decoding.


@dataclass(frozen=True)
class Turn:
    """One prompt under each setting."""

    category: str
    place: str  # This is where the prompt stands in the dataset.
    number: int  # The turns of a conversation count from 1.
    stats: dict[str, Stats]  # by the value of --speculate, PLAIN first
    changed: list[str]  # the settings whose tokens differ from plain decoding's
    bytes_per_token: float  # Plain decoding has to read this many.
    bandwidth: float  # bytes per second, measured among the runs
    peers: dict[str, dict[str, float]] = field(default_factory=dict)  # tokens/s, by peer and setting


def run_turns(
    engine: EngineCore,
    conversations: list[Conversation],
    modes: dict[str, dict[str, Any]],
    ask_peers: Callable[[list[int], int], dict[str, dict[str, float]]] = lambda prompt, tokens: {},
) -> Generator[Turn, None, None]:
    """Answers each prompt under each setting. They take turns at going first, and the peers come second.

    The engine should have no prefix cache, so that no answer helps another. Each setting gets
    plain decoding's answers as its earlier ones.
    """
    names = list(modes)
    bandwidth = Bandwidth(engine.target.backend)
    for mode in modes.values():
        engine.warmup(**mode)
    done = 0
    for conversation in with_progress(conversations, transient=True):
        answers: list[str] = []
        while len(answers) < len(conversation.turns):
            prompt = conversation.prompt(answers, engine.text_tokenizer)
            shift = done % len(names)
            first, *others = names[shift:] + names[:shift]
            try:
                found = {first: engine.generate(prompt, **modes[first])}
            except PromptError as error:
                warnings.warn(
                    f"skipping {conversation.place} from turn {len(answers) + 1} on: {error}", stacklevel=1
                )
                break
            peers = ask_peers(found[first].prompt_token_ids, len(found[first].token_ids))
            rate = bandwidth.measure()
            found |= {name: engine.generate(prompt, **modes[name]) for name in others}
            plain = found[PLAIN]
            answers.append(plain.text)
            stats = {name: found[name].stats for name in names}
            changed = [name for name in names if found[name].token_ids != plain.token_ids]
            read = bytes_per_pass(engine.target, plain.stats.prompt_tokens + len(plain.token_ids) / 2)
            yield Turn(
                conversation.category, conversation.place, len(answers), stats, changed, read, rate, peers
            )
            done += 1
    if not done:
        raise PromptError("every prompt had to be skipped")


def timed(turns: list[Turn]) -> list[Turn]:
    """Returns the turns that have a speed under every setting."""
    if found := [turn for turn in turns if all(stats.round_lengths for stats in turn.stats.values())]:
        return found
    raise SpecfastError("no answer had a second token, so there is nothing to time")


def bandwidth_used(turns: list[Turn]) -> tuple[float, float]:
    """Returns the bytes that plain decoding reads in a second, and those that the machine can."""
    rates = [turn.bytes_per_token * turn.stats[PLAIN].tokens_per_second for turn in turns]
    return median(filter(None, rates)), median(turn.bandwidth for turn in turns)


def _gained(stats: Stats) -> int:
    """Tokens after the first."""
    return sum(stats.round_lengths)


def _seconds(stats: Stats) -> float:
    return _gained(stats) / stats.tokens_per_second


def _whole_seconds(stats: Stats) -> float:
    return stats.time_to_first_token + _seconds(stats)


class Group:
    """Some turns under one setting. Pooled figures divide totals; the others average over answers."""

    def __init__(self, turns: list[Turn], setting: str) -> None:
        self.stats = [turn.stats[setting] for turn in turns]
        self.plain = [turn.stats[PLAIN] for turn in turns]
        self.rounds = [length for stats in self.stats for length in stats.round_lengths]
        self.speed = sum(map(_gained, self.stats)) / sum(map(_seconds, self.stats))
        self.plain_speed = sum(map(_gained, self.plain)) / sum(map(_seconds, self.plain))
        self.speed_up = self.speed / self.plain_speed

    def per_token(self, amount: Callable[[Stats], float], plain: bool = False) -> float:
        stats = self.plain if plain else self.stats
        return sum(map(amount, stats)) / (sum(map(_gained, stats)) + len(stats))

    def whole_speed_up(self) -> float:
        """This includes the time to the first token."""
        return self.per_token(_whole_seconds, plain=True) / self.per_token(_whole_seconds)

    def summary(self) -> dict[str, str]:
        speeds = [stats.tokens_per_second for stats in self.stats]
        plain = [stats.tokens_per_second for stats in self.plain]
        first = median(stats.time_to_first_token for stats in self.stats)
        return {
            "tokens/s": f"{self.speed:.1f}",
            "speed-up, pooled": f"{self.speed_up:.2f}x",
            "  mean per answer": f"{fmean(a / b for a, b in zip(speeds, plain, strict=True)):.2f}x",
            "  ratio of medians": f"{median(speeds) / median(plain):.2f}x",
            "  whole requests": f"{self.whole_speed_up():.2f}x",
            "tokens/round, pooled": f"{fmean(self.rounds):.2f}",
            "  mean per answer ": f"{fmean(fmean(stats.round_lengths) for stats in self.stats):.2f}",
            "drafts thrown away/token": f"{self.per_token(lambda s: s.drafted - s.accepted):.2f}",
            "target calls/token": f"{self.per_token(lambda s: s.target_calls):.2f}",
            "median time to first token": f"{first * 1e3:.0f} ms",
            "median time per token": f"{1e3 / median(speeds):.1f} ms",
        }

    def histogram(self) -> dict[int, float]:
        return {length: count / len(self.rounds) for length, count in sorted(Counter(self.rounds).items())}
