"""Replays recorded answers through the planner, and prints its speed-up over plain decoding.

With --ablate it takes each of the planner's constants out in turn, and prints what that changes.
"""

import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any
from unittest.mock import patch

import measure
import numpy as np
import record
import typer
from replay import Answer, Machine, Replay
from report import console
from rich.table import Table
from tables import new_table

from specfast.settings import choice, integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

RECORDING = Path(__file__).with_name("recordings") / "smollm2-1.7b.json.gz"
_LONG = 256  # A prompt of more tokens counts as long.
# With these values, each constant of specfast/planning/ no longer has any effect.
ABLATIONS: dict[str, Any] = {
    "calibration._MATCH_BUCKETS": (0, 0, 0, 0, 10**9),
    "calibration._LEARNING_RATE": 0,
    "calibration._MISS_RATE": 0,
    "calibration._TOLERATED_MISSES": 0,
    "costs._TIMING_SD": 1e-3,
    "costs._DRIFT_SD": 0,
    "costs._SLOPE_SD": 0,
    "costs._LOCAL_SD": 0,
    "costs._DRAFT_SHARE_SD": 0,
    "costs._RETENTION": 1,
    "costs._UPDATE_INTERVAL": 1,
    "costs._EXPLORATION": 0,
    "stats._PROBE_SHARE": 0,
    "stats._LENGTHS": 0,
    "stats._PASS_STEP": 0,
    "participation._PROBE_ROWS": 0,
    "participation._CATCH_UP_TOKENS": 1e9,
    "participation._MAX_CATCH_UP": math.inf,
    "participation._REINVESTED_SHARE": 1,
    "participation._GOOD_DRAFTER": 9.0,
    "planner._ROW_MARGIN": 0,
}

Batches = list[tuple[Machine, list[Answer]]]  # An engine runs these one after the other.
Engines = list[Batches]  # Each engine starts new.
Case = tuple[str, str]  # These are the names of a workload and of a machine.


def _interpolated(rows: list[int], times: list[float]) -> Callable[[int], float]:
    """Returns the time by rows. Beyond the largest pass that was timed, each row costs the same."""
    return lambda count: float(np.interp(count, rows, times)) * max(count / rows[-1], 1)


def _machines(passes: dict[str, Any]) -> dict[str, Machine]:
    """Returns the recorded machine for each format, and a made-up one on which rows are almost free."""
    machines = {
        name: Machine(
            _interpolated(timed["rows"], timed["target"]),
            _interpolated(timed["rows"], timed["drafter"]),
            *(timed[key] for key in ("draft_share", "cheap_rows", "max_rows")),
        )
        for name, timed in passes.items()
    }
    flat = _interpolated([1, 128, 512], [1, 1.5, 4])
    buckets = tuple(2**power for power in range(9))
    return {**machines, "made up": Machine(flat, lambda rows: 0.2 * flat(rows), 0.08, 64, 512, buckets, 0.2)}


def _workloads(answers: list[Answer], machine: Machine) -> Iterator[tuple[str, Engines]]:
    def alone(some: list[Answer], length: int | None = None, on: Machine = machine) -> Batches:
        return [(on, [replace(answer, tokens=answer.tokens[:length])]) for answer in some]

    def overconfident(answer: Answer) -> Answer:
        rankings = {
            read: [{token: 4 * logit for token, logit in top_k.items()} for top_k in some]
            for read, some in answer.rankings.items()
        }
        return replace(answer, rankings=rankings)

    short = [answer for answer in answers if len(answer.prompt) <= _LONG] or answers
    long = [answer for answer in answers if len(answer.prompt) > _LONG] or answers
    # With the top-k lists of another answer, a drafter is as confident as ever and hardly ever right.
    wrong = [replace(answer, rankings=short[index - 1].rankings) for index, answer in enumerate(short)]
    mixed = [(wrong if index // 2 % 2 == 0 else short)[index] for index in range(len(short))]
    quoting = [
        replace(answer, tokens=[t for at in (30, 200, 100) for t in answer.prompt[at : at + 60]])
        for answer in long
    ]
    no_drafter = replace(machine, drafter=None)
    costly_rows = replace(machine, target=lambda n: n * machine.target(1))
    yield "one at a time", [alone(short)]
    yield "new engine, 12 tokens", [alone(short[at : at + 2], 12) for at in range(0, len(short), 2)]
    yield "long prompts", [alone(short[:2] + long)]
    yield "long prompts, 6 tokens", [alone(short[:2], 24) + 4 * alone(long, 6)]
    lengths = cycle([6, 6, 6, 6, None])
    yield (
        "one answer in five is long",
        [[batch for one in short[:20] for batch in alone([one], next(lengths))]],
    )
    for size in (2, 4, 8):
        yield f"{size} at once", [[(machine, short[at : at + size]) for at in range(0, len(short), size)]]
    yield "lookup only", [alone(short, on=no_drafter)]
    yield "lookup only, across requests", [alone(short, on=replace(no_drafter, history=True))]
    yield (
        "lookup only, long quotes",
        [alone(3 * [answer for answer in quoting if answer.tokens], on=no_drafter)],
    )
    yield "overconfident drafter", [alone([*map(overconfident, short[:12])])]
    yield "useless drafter", [alone(wrong[:12])]
    yield "useless half the time", [alone(mixed[:16])]
    yield "drafter as slow as target", [alone(short[:12], on=replace(machine, drafter=machine.target))]
    yield "rows become cheap", [alone(short[:8], on=costly_rows) + alone(short[8:])]


def speed_ups(path: Path, seeds: int, chain: int | None = None, ablated: str = "") -> dict[Case, float]:
    """Returns plain decoding's time after the prefill over the planner's, or over a fixed chain's."""
    passes, recorded = record.load(path)
    times: dict[Case, np.ndarray] = {}
    with ExitStack() as stack:
        for name in filter(None, ablated.split(",")):
            stack.enter_context(patch(f"specfast.planning.{name}", ABLATIONS[name]))
        for seed, (name, base) in product(range(seeds), _machines(passes).items()):
            for workload, engines in _workloads(random.Random(seed).sample(recorded, len(recorded)), base):
                for batches in filter(None, engines):
                    replay = Replay(batches[0][0], seed)
                    for machine, batch in batches if chain is None or replay.machine.drafter else ():
                        replay.machine = machine
                        both = np.array([replay.plain(batch), replay.generate(batch, chain).decode])
                        times[workload, name] = times.get((workload, name), 0) + both
    return {case: plain / drafted for case, (plain, drafted) in times.items() if drafted}


def _by_case(title: str, found: dict[Case, float]) -> Table:
    workloads, machines = (dict.fromkeys(names) for names in zip(*found, strict=True))
    table = new_table(title, *machines)
    for workload in workloads:
        table.add_row(workload, *(f"{found[workload, machine]:.2f}" for machine in machines))
    return table


@app.command(help=__doc__)
def main(
    recording: Annotated[
        Path, typer.Option(help="What record.py wrote.", exists=True, show_default=False)
    ] = RECORDING,
    seeds: Annotated[int, typer.Option(help="Runs with other noise and another order of prompts.")] = 2,
    chain: Annotated[int | None, typer.Option(help="Also replay chains of this length.")] = None,
    ablate: Annotated[
        list[str] | None, typer.Option(help="all, or constants joined by commas. Can be repeated.")
    ] = None,
) -> None:
    ablations = list(ABLATIONS) if ablate == ["all"] else ablate or []
    for name in (name for names in ablations for name in names.split(",")):
        choice("--ablate", name, tuple(ABLATIONS))
    run = partial(speed_ups, recording, integer("--seeds", seeds, 1))
    console.print(_by_case("auto over plain", usual := run()))
    if chain is not None:
        console.print(_by_case(f"chains of {chain} over plain", run(integer("--chain", chain, 1, 63))))
    if not ablations:
        return
    table = new_table("without", "mean", "worst", "in the case", "best")
    with ProcessPoolExecutor() as processes:
        for names, found in zip(ablations, processes.map(partial(run, None), ablations), strict=True):
            ratios = {case: found[case] / usual[case] for case in usual}
            worst = min(ratios, key=ratios.__getitem__)
            figures = geometric_mean(ratios.values()), ratios[worst], max(ratios.values())
            mean, least, most = (f"{figure - 1:+.1%}" for figure in figures)
            table.add_row(names.replace(",", "\n"), mean, least, "; ".join(worst), most)
    console.print(table)


if __name__ == "__main__":
    measure.run(app)
