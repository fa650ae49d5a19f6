"""Prints and plots results that throughput.py has saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import measure
import typer
from peers import comparison_report
from results import Results
from rich.console import Console
from tables import new_table

from specfast import SettingError
from specfast.bench.turns import PLAIN, Group, bandwidth_used, timed
from specfast.cli.terminal import escape_controls
from specfast.utils.saving import staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

Plot = Annotated[
    Path | None,
    typer.Option(help="Draw the speed-ups, or the comparison: a .png, .svg or .pdf.", dir_okay=False),
]


def _groups(results: Results) -> dict[str, dict[str, Group]]:
    """Returns the groups by setting, and then by category."""
    turns = timed(results.turns)
    names = sorted({turn.category for turn in turns} - {"all"})
    categories = {name: [turn for turn in turns if turn.category == name] for name in names} | {"all": turns}
    return {
        setting: {name: Group(some, setting) for name, some in categories.items()}
        for setting in turns[0].stats
    }


def show(results: Results) -> None:
    options = results.options
    settings = _groups(results)
    console.print(
        f"{options['model']}, {options['quantize'] or 'as stored'}, drafting by {options['drafter']},"
        f" temperature {options['temperature']}\n{results.hardware}"
    )
    speculative = {setting: groups for setting, groups in settings.items() if setting != PLAIN}
    for setting, groups in speculative.items():
        table = new_table(
            f"speculate {setting}",
            "plain tokens/s",
            "speculative",
            "speed-up",
            "whole requests",
            "tokens/round",
        )
        for name, group in groups.items():
            speeds = f"{group.plain_speed:.1f}", f"{group.speed:.1f}", f"{group.speed_up:.2f}x"
            table.add_row(
                escape_controls(name), *speeds, f"{group.whole_speed_up():.2f}x", f"{fmean(group.rounds):.2f}"
            )
        console.print(table, "tokens gained per round", sep="\n")
        for length, share in groups["all"].histogram().items():
            console.print(f"{length:3} {share:4.0%} {'#' * round(60 * share)}")

    summaries = [groups["all"].summary() for groups in settings.values()]
    table = new_table("", "plain", *speculative)
    for row in summaries[0]:
        table.add_row(row, *(summary[row] for summary in summaries))
    console.print(table)
    used, ceiling = bandwidth_used(results.turns)
    console.print(
        f"plain decoding reads at {used / ceiling:.0%} of the measured bandwidth, {ceiling / 1e9:.1f} GB/s"
    )
    equal = sum(not turn.changed for turn in results.turns)
    console.print(f"the same tokens as plain decoding on {equal} of {len(results.turns)} prompts")
    if results.compared:
        console.print("", *comparison_report.tables(results))


def _draw(figure: "Figure", results: Results) -> None:
    settings = {setting: groups for setting, groups in _groups(results).items() if setting != PLAIN}
    speeds, lengths = figure.subplots(1, 2, width_ratios=(3, 2))
    for index, (setting, groups) in enumerate(settings.items()):
        width = 0.8 / len(settings)
        histogram = groups["all"].histogram()
        shift = (index + 0.5) * width - 0.4
        gains = [each.speed_up for each in groups.values()]
        speeds.bar([at + shift for at in range(len(groups))], gains, width, label=setting)
        speeds.set_xticks(range(len(groups)), list(groups), rotation=30, ha="right", parse_math=False)
        lengths.bar([at + shift for at in histogram], list(histogram.values()), width)
    speeds.axhline(1, color="black", linewidth=0.8)
    speeds.set(ylabel="speed-up over plain decoding")
    speeds.legend(title="speculate")
    lengths.set(xlabel="tokens gained per round", ylabel="share of the rounds")
    lengths.locator_params("x", integer=True)
    figure.suptitle(f"{results.options['model']}\n{results.hardware}", parse_math=False)


@contextmanager
def plotter(path: Path | None) -> Iterator[Callable[[list[Results]], None]]:
    """Checks at once what drawing will need."""
    if path is None:
        yield lambda _: None
        return
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingError(f"--plot takes a .png, .svg or .pdf file, not {path}")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SettingError("--plot needs the package `matplotlib`: pip install matplotlib") from error

    def draw(runs: list[Results]) -> None:
        figure = Figure(figsize=(12, 4.5), layout="constrained")
        if all(run.compared for run in runs):
            comparison_report.draw(figure, runs)
        elif len(runs) == 1:
            _draw(figure, runs[0])
        else:
            raise SettingError("--plot takes several results only if all were made with --against")
        figure.savefig(staging)

    with staged(path) as staging:
        yield draw


@app.command(help=__doc__)
def main(paths: Annotated[list[Path], typer.Argument(help="What --json wrote.")], plot: Plot = None) -> None:
    with plotter(plot) as draw:
        runs = [Results.load(path) for path in paths]
        for results in runs:
            show(results)
        draw(runs)


if __name__ == "__main__":
    measure.run(app)
