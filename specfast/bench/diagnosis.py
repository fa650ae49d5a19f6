"""Tells a user what speculation gains on their model and machine, and what limits it."""

from collections import Counter
from statistics import fmean

from specfast.bench.turns import PLAIN, Group, Turn, bandwidth_used, timed
from specfast.results import Stats

AUTO = "auto"
_FEW_TOKENS = 1.5  # Below this many tokens in a round, nothing else is worth improving.
_ALMOST_FREE = 0.15  # A part that adds less than this share of a plain round is not to blame.


def _limit(tokens: float, costs: dict[str, float], drafter: str) -> str:
    """`costs` has what a round takes beyond a plain one, in plain rounds."""
    largest = max(costs, key=costs.__getitem__)
    if tokens < _FEW_TOKENS and drafter == "lookup":
        return "lookup only guesses text that repeats. Name a smaller model with --draft."
    if tokens < _FEW_TOKENS:
        return (
            "little is drafted or accepted, as the drafter is seldom right or costs too much beside the"
            " model. Try another with --draft."
        )
    if costs[largest] < _ALMOST_FREE:
        return "drafts are almost free here, so only a drafter that is right more often would gain more."
    return {
        "target": "each drafted token costs the target arithmetic. More cores or a GPU would check more.",
        "drafter": "the drafter's own passes. A smaller drafter would cost less, if it is right as often.",
        "host": "the host's work between passes, as this model's passes are short.",
    }[largest]


def _seconds_per_round(answers: list[Stats]) -> dict[str, float]:
    rounds = sum(len(stats.round_lengths) for stats in answers)
    return {
        "target": sum(stats.verify_seconds for stats in answers) / rounds,
        "drafter": sum(stats.draft_seconds for stats in answers) / rounds,
        "host": sum(stats.host_seconds for stats in answers) / rounds,
    }


def diagnose(all_turns: list[Turn], drafter: str) -> list[str]:
    """Returns the lines of the report."""
    turns = timed(all_turns)
    group = Group(turns, AUTO)
    used, ceiling = bandwidth_used(turns)
    by_prompt = [turn.stats[AUTO].tokens_per_second / turn.stats[PLAIN].tokens_per_second for turn in turns]
    tokens = fmean(group.rounds)
    plain_round = 1 / group.plain_speed
    parts = _seconds_per_round(group.stats)
    plain_parts = _seconds_per_round(group.plain)
    whole = sum(parts.values())
    sources = sum((Counter(stats.accepted_by) for stats in group.stats), Counter[str]())
    equal = len([turn for turn in all_turns if not turn.changed])
    return [
        f"plain decoding: {group.plain_speed:.1f} tokens/s,"
        f" at {used / ceiling:.0%} of the memory's {ceiling / 1e9:.0f} GB/s",
        f"speculation: {group.speed:.1f} tokens/s, {group.speed_up:.2f} times as fast"
        f" ({min(by_prompt):.2f} to {max(by_prompt):.2f} by prompt)",
        f"with the prompts' prefill: {group.whole_speed_up():.2f} times as fast",
        f"the same tokens on {equal} of {len(all_turns)} prompts",
        f"a round: {tokens:.2f} tokens in {whole * 1e3:.1f} ms, against 1 in {plain_round * 1e3:.1f} ms",
        "its time: " + ", ".join(f"{part} {seconds / whole:.0%}" for part, seconds in parts.items()),
        "accepted tokens: "
        + (", ".join(f"{count} from {source}" for source, count in sources.most_common()) or "none"),
        "what limits it: "
        + _limit(tokens, {part: (parts[part] - plain_parts[part]) / plain_round for part in parts}, drafter),
    ]
