"""Times plain against speculative decoding, prompt by prompt, and checks that their tokens are equal."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import measure
import random_model
import random_report
import typer
from measure import DEFAULT_MODEL, Bandwidth, bytes_per_pass, describe, target_of
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from specfast import Engine, Result, SpecfastError, flags
from specfast.settings import Settings, integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass(frozen=True)
class Pair:
    category: str
    plain: Result
    speculative: Result
    bandwidth: float  # bytes per second, measured between the two runs


def read_prompts() -> list[dict[str, str]]:
    lines = Path(__file__).with_name("prompts.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def run_pairs(engine: Engine, prompts: list[dict[str, str]], settings: dict[str, Any]) -> list[Pair]:
    """The two take turns at going first. The engine computes every prompt afresh."""
    bandwidth = Bandwidth(target_of(engine).decoder.backend)
    modes = [{**settings, "speculate": 0}, settings]
    for mode in modes:
        engine.warmup(**mode)
    pairs = []
    progress = track(prompts, "generating", console=Console(stderr=True), transient=True, auto_refresh=False)
    for index, entry in enumerate(progress):
        chat = engine.tokenizer is not None and engine.tokenizer.chat_template
        prompt: Any = [{"role": "user", "content": entry["prompt"]}] if chat else entry["prompt"]
        order = -1 if index % 2 else 1
        first = engine.generate(prompt, **modes[::order][0])
        rate = bandwidth.measure()
        plain, speculative = [first, engine.generate(prompt, **modes[::order][1])][::order]
        pairs.append(Pair(entry["category"], plain, speculative, rate))
    return pairs


def speed(results: list[Result]) -> float:
    """All tokens after the first ones, over all the time that they took."""
    stats = [result.stats for result in results]
    time = sum(sum(each.round_lengths) / each.tokens_per_second for each in stats)
    return sum(sum(each.round_lengths) for each in stats) / time


def rounds_of(pairs: list[Pair]) -> list[int]:
    return [length for pair in pairs for length in pair.speculative.stats.round_lengths]


def print_speeds(pairs: list[Pair]) -> None:
    table = Table("", "plain tokens/s", "speculative", "speed-up", "tokens/round", box=box.SIMPLE)
    for name in (*sorted({pair.category for pair in pairs}), "all"):
        group = [pair for pair in pairs if name in (pair.category, "all")]
        plain, fast = speed([pair.plain for pair in group]), speed([pair.speculative for pair in group])
        rounds = rounds_of(group)
        table.add_row(
            name, f"{plain:.1f}", f"{fast:.1f}", f"{fast / plain:.2f}x", f"{sum(rounds) / len(rounds):.2f}"
        )
    console.print(table)
    medians = []
    for name, results in (
        ("plain", [p.plain for p in pairs]),
        ("speculative", [p.speculative for p in pairs]),
    ):
        first = median(result.stats.time_to_first_token for result in results)
        medians.append(median(result.stats.tokens_per_second for result in results))
        console.print(
            f"{name}: median time to first token {first * 1e3:.0f} ms, per token {1e3 / medians[-1]:.1f} ms"
        )
    console.print(f"speed-up as a ratio of medians: {medians[1] / medians[0]:.2f}x")


def print_bandwidth(engine: Engine, pairs: list[Pair]) -> None:
    def read_rate(result: Result) -> float:
        context = result.stats.prompt_tokens + len(result.token_ids) / 2
        return bytes_per_pass(target_of(engine), context) * result.stats.tokens_per_second

    used, ceiling = median(read_rate(pair.plain) for pair in pairs), median(pair.bandwidth for pair in pairs)
    console.print(
        f"plain decoding reads at {used / ceiling:.0%} of the measured bandwidth, {ceiling / 1e9:.1f} GB/s"
    )


def print_histogram(pairs: list[Pair]) -> None:
    rounds = rounds_of(pairs)
    console.print("\ntokens gained per round")
    for length, count in sorted(Counter(rounds).items()):
        console.print(f"{length:3} {count / len(rounds):4.0%} {'#' * round(60 * count / len(rounds))}")


@app.command(help=__doc__)
def main(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    random_weights: random_model.Shape = None,
    max_samples: Annotated[int, typer.Option(help="The most prompts; with random weights, timings.")] = 24,
    seed: Annotated[int, typer.Option(help="For the order of the prompts, and for sampling.")] = 0,
    max_new_tokens: flags.MaxNewTokens = 64,
    temperature: flags.Temperature = 0.0,
    draft: flags.Draft = "auto",
    speculate: flags.Speculation = "auto",
    acceptance: flags.Acceptance = "match",
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    max_context: flags.MaxContext = None,
    cache_tokens: flags.CacheTokens = None,
    cuda_graphs: flags.CudaGraphs = True,
    threads: flags.Threads = None,
    revision: flags.Revision = None,
) -> None:
    settings = {
        name: context.params[name] for name in ("seed", "max_new_tokens", "temperature", "acceptance")
    }
    settings["speculate"] = flags.parse_speculate(speculate)
    Settings.of(settings)
    samples = integer("--max-samples", max_samples, 1)
    if random_weights:
        with random_model.open_engine(context.params) as engine:
            return random_report.report(engine, context.params, min(samples, 7), console)

    prompts = read_prompts()
    random.Random(seed).shuffle(prompts)
    prompts = prompts[:samples]

    with flags.open_engine(context.params) as engine:
        pairs = run_pairs(engine, prompts, settings)
        timed = [
            pair for pair in pairs if pair.plain.stats.round_lengths and pair.speculative.stats.round_lengths
        ]
        if not timed:
            raise SpecfastError("no answer had a second token, so there is nothing to time")
        console.print(f"{model}, {quantize or 'as stored'}, speculate {speculate}, temperature {temperature}")
        console.print(describe(target_of(engine).decoder.backend))
        print_speeds(timed)
        print_bandwidth(engine, timed)
        print_histogram(timed)

    equal = sum(pair.plain.token_ids == pair.speculative.token_ids for pair in pairs)
    console.print(f"\nthe same tokens as plain decoding on {equal} of {len(pairs)} prompts")
    promised = engine.backend_name != "reference" and (acceptance == "match" or temperature == 0)
    if promised and equal < len(pairs):
        raise SpecfastError("speculation changed the output, which is a bug in specfast")


if __name__ == "__main__":
    measure.run(app)
