"""The table and the chart of results that have peers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING

from results import OURS, PROMPT_TOKENS, Results
from rich.table import Table
from tables import new_table

from specfast.bench.turns import PLAIN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Speeds = dict[str, list[float]]  # by setting, then by prompt


def _speeds(results: Results) -> dict[str, Speeds]:
    """Returns the speeds by engine. Each one's first setting is plain decoding."""
    turns = [turn for turn in results.turns if turn.peers]
    ours = {name: [turn.stats[name].tokens_per_second for turn in turns] for name in turns[0].stats}
    return {
        peer: {setting: [turn.peers[peer][setting] for turn in turns] for setting in settings}
        for peer, settings in turns[0].peers.items()
    } | {OURS: {"plain" if name == PLAIN else name: speeds for name, speeds in ours.items()}}


def _best(speeds: Speeds) -> str:
    return max(speeds, key=lambda setting: median(speeds[setting]))


def _row(label: str, ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, _, high = quantiles(ratios * 2 if len(ratios) == 1 else ratios, method="inclusive")
    a = median(ours)
    b = median(theirs)
    return [label, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}x", f"{low:.2f} to {high:.2f}"]


def tables(results: Results) -> Iterator[Table]:
    engines = _speeds(results)
    ours = engines.pop(OURS)
    for peer, theirs in engines.items():
        title = f"against {peer} ({results.peers[peer]})"
        table = new_table("median tokens/s", "ours", "theirs", "ratio", "quartiles", title=title)
        for our_setting in ours:
            for other in ["plain"] if our_setting == "plain" else theirs:
                best = " (its best)" if other == _best(theirs) else ""
                table.add_row(*_row(f"{our_setting} over {other}{best}", ours[our_setting], theirs[other]))
        if prefill := results.prompt_speeds:
            length = results.options.get("prompt_tokens", PROMPT_TOKENS)
            table.add_row(*_row(f"a prompt of {length} tokens", prefill[OURS], prefill[peer]))
        yield table


def draw(figure: "Figure", runs: Sequence[Results]) -> None:
    """Draws each engine's plain decoding, beside a peer's best other setting or our first."""
    figure.set_size_inches(8, 0.9 + sum(0.6 * len(_speeds(run)) + 0.4 for run in runs))
    panels = figure.subplots(len(runs), sharex=True, squeeze=False)[:, 0]
    for panel, run in zip(panels, runs, strict=True):
        for engine, speeds in _speeds(run).items():
            other = list(speeds)[:2][-1] if engine == OURS else _best({**speeds, "plain": [0]})
            colours = ("#8fb8e6", "#1f63b5") if engine == OURS else ("#c8c8c8", "#858585")
            for setting, colour in zip(dict.fromkeys(["plain", other]), colours, strict=False):
                bar = panel.barh(f"{engine}, {setting}", median(speeds[setting]), color=colour)
                panel.bar_label(bar, fmt="%.1f", padding=3)
        weights = f"{Path(run.options['model']).name}, {run.options['quantize'] or 'as stored'}"
        panel.set_title(weights, loc="left", fontweight="bold", fontsize=10, parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    panels[-1].set_xlabel(f"median tokens per second\n{runs[0].hardware}", parse_math=False)
