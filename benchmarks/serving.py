"""Times several requests at once, plain and speculative, and one stream through the server."""

import json
import math
import os
import re
import subprocess
import sys
import time
import urllib.request
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import measure
import named_sets
import typer
from measure import DEFAULT_MODEL
from numpy import median  # which, unlike the standard library's, keeps a NaN
from report import console
from rich.table import Table
from tables import new_table

from specfast import SpecfastError
from specfast.bench.hardware import describe
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.settings import integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_FOR_THE_SERVER = "draft", "quantize", "dtype", "device", "max_context", "threads"


class Timing(NamedTuple):
    steady: float  # tokens/s from the last first token until the first answer ends
    whole: float  # tokens/s with the prompts
    tokens: list[list[int]]


def at_once(engine: EngineCore, prompts: list[list[int]], **settings: Any) -> Timing:
    def read(prompt: list[int]) -> list[tuple[float, list[int]]]:
        return [(time.perf_counter(), chunk.token_ids) for chunk in engine.stream(prompt, **settings)]

    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        logs = list(threads.map(read, prompts))
    ended = time.perf_counter()
    tokens = [[token for _, ids in log for token in ids] for log in logs]
    start = max(log[0][0] for log in logs)
    stop = min(log[-1][0] for log in logs)
    # Each stream's own rate between its chunks in that stretch, as threads note a round at different times.
    inside = [[entry for entry in log if start <= entry[0] <= stop] for log in logs]
    if min(map(len, inside)) < 2:
        warnings.warn("the answers did not overlap: raise --max-new-tokens or --cache-tokens", stacklevel=1)
        steady = math.nan
    else:
        steady = sum(sum(len(ids) for _, ids in log[1:]) / (log[-1][0] - log[0][0]) for log in inside)
    return Timing(steady, sum(map(len, tokens)) / (ended - began), tokens)


def concurrency_table(
    engine: EngineCore, prompts: list[list[int]], counts: list[int], repeats: int, length: int
) -> Table:
    found: dict[tuple[int, int | str], list[Timing]] = {}
    for repeat in range(repeats):
        for count in counts:
            some = [prompts[(repeat * count + index) % len(prompts)] for index in range(count)]
            for mode in (0, "auto")[:: (-1) ** repeat]:
                timing = at_once(engine, some, speculate=mode, max_new_tokens=length, ignore_eos=True)
                found.setdefault((count, mode), []).append(timing)
            if (
                engine.backend_name != "reference"
                and found[count, 0][-1].tokens != found[count, "auto"][-1].tokens
            ):
                raise SpecfastError("speculation changed the output, which is a bug in specfast")
    steady = {key: median([timing.steady for timing in timings]) for key, timings in found.items()}
    whole = {key: median([timing.whole for timing in timings]) for key, timings in found.items()}
    columns = "at once", "plain tokens/s", "over one stream", "auto tokens/s", "over plain", "with prompts"
    table = new_table(*columns)
    for count in counts:
        plain = steady[count, 0]
        auto = steady[count, "auto"]
        ratios = plain / steady[1, 0], auto / plain, whole[count, "auto"] / whole[count, 0]
        gain, speed_up, overall = (f"{ratio:.2f}x" for ratio in ratios)
        table.add_row(str(count), f"{plain:.1f}", gain, f"{auto:.1f}", speed_up, overall)
    return table


@contextmanager
def server(options: dict[str, Any]) -> Iterator[str]:
    """Starts a server with the same model in a second process, and gives its address."""
    given = [f"--{name.replace('_', '-')}={options[name]}" for name in _FOR_THE_SERVER if options[name]]
    command = [sys.executable, "-m", "specfast", "serve", options["model"], "--port=0", "--no-prefix-cache"]
    root = Path(__file__).parents[1]
    env = {**os.environ, "PYTHONPATH": str(root), "SPECFAST_API_KEY": ""}
    with subprocess.Popen([*command, *given], stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if found := re.search(r"serving .* at (http://\S+)", line):
                    yield found[1]
                    return
            raise SpecfastError(f"the server did not start: {line}")
        finally:
            process.terminate()


def served(address: str, prompt: list[int], length: int) -> float:
    """Returns the tokens per second after the first, as a client sees them."""
    body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "temperature": 0, "stream": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        times = [time.perf_counter() for line in response if line.startswith(b"data: {")]
    return (length - 1) / (times[-1] - times[0])


@app.command(help=__doc__)
@flags.shared(*_FOR_THE_SERVER, "cache_tokens", max_new_tokens=64)
def main(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    concurrency: Annotated[
        list[int] | None, typer.Option(help="Can be repeated. By default 2, 4 and 8.")
    ] = None,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 5,
    server_prompts: Annotated[int, typer.Option(help="To time through the server; 0 for none.")] = 12,
    dataset: Annotated[str | None, typer.Option(help="As for throughput.py.")] = None,
    **shared: Any,
) -> None:
    counts = sorted({1, *(integer("--concurrency", count, 1) for count in concurrency or (2, 4, 8))})
    length = integer("--max-new-tokens", shared["max_new_tokens"], 8)
    conversations = named_sets.pick(dataset, 24, 0)
    with flags.open_engine({**context.params, "max_batch": counts[-1], "prefix_cache": False}) as engine:
        prompts = [
            engine.encoder.encode(chat.prompt([], engine.text_tokenizer), {}, length)
            for chat in conversations
        ]
        engine.warmup()
        console.print(
            f"{model}, {shared['quantize'] or 'as stored'}\n{describe(engine.target.decoder.backend)}"
        )
        if integer("--repeats", repeats, 0):
            console.print(concurrency_table(engine, prompts, counts, repeats, length))
        if not integer("--server-prompts", server_prompts, 0):
            return
        speeds: dict[bool, list[float]] = {False: [], True: []}
        with server(context.params) as address:
            for index, prompt in enumerate(prompts[:server_prompts]):
                for remote in (False, True)[:: (-1) ** index]:
                    speeds[remote].append(
                        served(address, prompt, length)
                        if remote
                        else at_once(engine, [prompt], max_new_tokens=length, ignore_eos=True).steady
                    )
        direct = median(speeds[False])
        through = median(speeds[True])
        console.print(
            f"one stream: {direct:.1f} tokens/s,"
            f" and through the server {through:.1f} ({through / direct:.0%})"
        )


if __name__ == "__main__":
    measure.run(app)
