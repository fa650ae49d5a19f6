"""The measurements of gpu_check.py. A stage yields tables, each a header and then its rows."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import layers
import passes
import random_model
import torch
from measure import medians
from op_times import READING, time_ops
from peers import hugging_face
from tables import rows_label

from specfast import Request, Stats, Tree
from specfast.backends.state import PAGE
from specfast.bench.hardware import Bandwidth, bytes_per_pass, describe
from specfast.drafters.drafting import Drafting
from specfast.engine.core import EngineCore
from specfast.runtime.kv_pool import pages_for
from specfast.runtime.target import Target
from specfast.utils import machine

Rows = list[list[str]]


class Sizes(NamedTuple):
    shape: str
    draft_shape: str
    device: str
    context: int  # The length of the prompt that decoding follows.
    prompt: int  # The length of the prompt on which prefill is timed.
    long_prompt: int
    batch: int
    large_batch: int
    tokens: int
    auto_tokens: int  # The length of the answers that are timed under "auto".
    nodes: tuple[int, ...]  # A tree's root is among them.
    rows: tuple[int, ...]
    tuned_rows: tuple[int, ...]
    repeats: int
    layers: int | None = None


FULL = Sizes(
    shape="llama-3.1-8b",
    draft_shape="llama-3.2-1b",
    device="cuda",
    context=1000,
    prompt=4096,
    long_prompt=32768,
    batch=32,
    large_batch=128,
    tokens=64,
    auto_tokens=128,
    nodes=(8, 16, 32, 64),
    rows=(1, 16, 64),
    tuned_rows=(16, 32, 64, 256, 2048),
    repeats=3,
)
SHALLOW = FULL._replace(layers=2, repeats=1, tokens=4, auto_tokens=4)  # It launches the same kernels as FULL.
TINY = Sizes(
    shape="tiny",
    draft_shape="tiny",
    device="cpu",
    context=2,
    prompt=4,
    long_prompt=6,
    batch=2,
    large_batch=3,
    tokens=2,
    auto_tokens=2,
    nodes=(3,),
    rows=(1,),
    tuned_rows=(16,),
    repeats=1,
    layers=1,
)
_BATCH_CONTEXT = 128
# A DFlash chain of 16 nodes gains this many tokens a round for Qwen3-8B on MT-Bench (arXiv 2609.39972).
_PUBLISHED_ACCEPTANCE = 4.54
# With this bias, random models agree on a few likely tokens, so trees grow as deep as with trained ones.
_LIKELY = {"logit_bias": {5: 30.0, 6: 28.0, 7: 27.0}, "ignore_eos": True}
# With this penalty, a random model seldom repeats itself, so lookup fails as a random drafter does.
_UNLIKELY = {"presence_penalty": 2.0, "ignore_eos": True}
_CPU_PROMPT = 96
_CPU_TOKENS = 12
_CPU_ROWS = 4


def _batch_lengths(sizes: Sizes) -> tuple[int, int]:
    """Returns the length of a batch's prompts, and that of the answers which outlast the timed one."""
    prefill_rounds = sizes.batch // 2  # This is generous: a round reads four of these prompts.
    return min(sizes.context, _BATCH_CONTEXT), prefill_rounds + sizes.tokens


def open_engine(sizes: Sizes, format: str, drafter: str | None = None) -> EngineCore:
    longest = sizes.prompt + sizes.context + 2 * max(sizes.nodes) + sizes.batch
    options = {
        "random_weights": sizes.shape,
        "backend": "triton",
        "device": sizes.device,
        "dtype": "bfloat16",
    }
    # With fewer pages, the batch's last request would be preempted, and that is the one which is timed.
    batch_tokens = sizes.batch * pages_for(sum(_batch_lengths(sizes))) * PAGE
    room = {
        "max_context": longest,
        "cache_tokens": max(longest, batch_tokens),
        "max_batch": sizes.batch,
    }
    quantize = None if format == "bfloat16" else format
    return random_model.open_engine({**options, **room, "quantize": quantize}, drafter, sizes.layers)


def _speeds(name: str, sizes: Sizes, found: dict[str, float]) -> Rows:
    return [
        [name, "tokens/s"],
        [f"plain decoding behind {sizes.context} tokens", f"{found['plain']:.1f}"],
        [f"prefill of {sizes.prompt} tokens", f"{found['prefill']:.0f}"],
        [f"batch {sizes.batch}, in all", f"{found['batch']:.0f}"],
    ]


def _batch_speed(engine: EngineCore, sizes: Sizes) -> float:
    """Times the last request's answer, which starts after all prefill. The whole batch runs until it ends."""
    prompt_tokens, longest_answer = _batch_lengths(sizes)
    prompt = passes.prompt(prompt_tokens)
    others = [Request(prompt, max_new_tokens=longest_answer)] * (sizes.batch - 1)
    results = engine.generate([*others, Request(prompt, max_new_tokens=sizes.tokens)], ignore_eos=True)
    return sizes.batch * results[-1].stats.tokens_per_second


def plain(format: str, sizes: Sizes) -> Iterator[Rows]:
    with open_engine(sizes, format) as engine:
        target = engine.target
        measures: dict[str, passes.Measure] = {
            "plain": passes.decoding(engine, sizes.context, sizes.tokens),
            "prefill": passes.prefill(engine, sizes.prompt),
            "batch": partial(_batch_speed, engine, sizes),
            "bandwidth": Bandwidth(target.backend).measure,
        }
        found = medians(measures, sizes.repeats)
        most = found["bandwidth"] / bytes_per_pass(target, sizes.context + sizes.tokens / 2)
        yield [
            *_speeds(format, sizes, found),
            [f"plain at the measured {found['bandwidth'] / 1e9:.0f} GB/s", f"{most:.1f}"],
        ]

        times = time_ops(target, list(sizes.rows), sizes.context, 3 * sizes.repeats - 2)
        names = dict.fromkeys(name for name, rows in times if (name, rows) != READING)
        header = [
            f"ms per pass in {format}",
            *(rows_label(rows) for rows in sizes.rows),
        ]
        yield [
            header,
            *([name, *(f"{times[name, rows] * 1e3:.3f}" for rows in sizes.rows)] for name in sorted(names)),
        ]


def scale(sizes: Sizes) -> Iterator[Rows]:
    """Times a long prompt and a large batch. Each runs twice, and the second run counts."""
    sizes = sizes._replace(prompt=sizes.long_prompt, batch=sizes.large_batch)
    with open_engine(sizes, "bfloat16") as engine:
        for _ in range(2):
            long = engine.generate(passes.prompt(sizes.prompt), max_new_tokens=sizes.tokens, ignore_eos=True)
            batch = _batch_speed(engine, sizes)
    found = {
        "plain": long.stats.tokens_per_second,
        "prefill": sizes.prompt / long.stats.time_to_first_token,
        "batch": batch,
    }
    yield _speeds("bfloat16 at scale", sizes._replace(context=sizes.prompt), found)


def cold_start(sizes: Sizes) -> Iterator[Rows]:
    """Times a first start, with a drafter. Python's imports and the reading of real weights come on top."""
    import triton

    in_turn: list[bool] = []  # For each kernel, whether the start's dry run has missed it.

    def note_compilation(**_: Any) -> None:
        in_turn.append(threading.current_thread() is threading.main_thread())

    with (
        tempfile.TemporaryDirectory() as empty,
        patch.dict("os.environ", TRITON_CACHE_DIR=empty),
        patch.object(triton.knobs.compilation, "listener", note_compilation),
    ):
        start = time.perf_counter()
        with open_engine(sizes, "bfloat16", "dflash") as engine:
            opened = time.perf_counter()
            engine.generate(passes.prompt(sizes.context), max_new_tokens=1)
            answered = time.perf_counter()
    yield [
        ["with an empty Triton cache", "s"],
        ["opening the engine", f"{opened - start:.1f}"],
        [f"then the first token behind {sizes.context}", f"{answered - opened:.2f}"],
        ["in all", f"{answered - start:.1f}"],
    ]
    yield [
        ["compiled", "kernels"],
        ["side by side", str(in_turn.count(False))],
        ["in turn, which none should be", str(in_turn.count(True))],
    ]


def transformers(sizes: Sizes) -> Iterator[Rows]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = random_model.config_of(sizes.shape)
    config["num_hidden_layers"] = sizes.layers or config["num_hidden_layers"]
    with torch.device(sizes.device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16).eval()
    generate = partial(hugging_face.generate, model, temperature=0)
    measures = {
        "plain": lambda: generate(passes.prompt(sizes.context), sizes.tokens).answer,
        "prefill": lambda: generate(passes.prompt(sizes.prompt), 1).prompt,
        "batch": lambda: (
            generate(
                passes.prompt(min(sizes.context, _BATCH_CONTEXT)), sizes.tokens, batch=sizes.batch
            ).answer
        ),
    }
    yield _speeds("transformers in bfloat16", sizes, medians(measures, 1))


def _round_times(engine: EngineCore, sizes: Sizes, nodes: int) -> list[float]:
    """Returns the median seconds of a whole round, of the device's drafting, and of its verifying."""
    queue = engine.target.backend.queue
    launch = Drafting.launch
    collector = Target.collector
    rounds: list[list[Any]] = []

    def launching(*arguments: Any) -> Any:
        rounds.append([time.perf_counter(), queue.mark()])
        paths = launch(*arguments)
        rounds[-1].append(queue.mark())
        return paths

    def collecting(*arguments: Any) -> Any:
        if rounds:
            rounds[-1].append(queue.mark())
        return collector(*arguments)

    def run() -> None:
        stream = engine.stream(
            passes.prompt(sizes.context), speculate=Tree(nodes - 1), max_new_tokens=10**6, **_LIKELY
        )
        while len(rounds) < 2 + sizes.tokens // 4:
            next(stream)
        stream.close()

    with patch.object(Drafting, "launch", launching), patch.object(Target, "collector", collecting):
        for _ in range(min(sizes.repeats, 2)):  # The first run warms the device up.
            rounds.clear()
            run()
    by_round = [
        (after[0] - marks[0], queue.seconds(marks[1], marks[2]), queue.seconds(marks[2], marks[3]))
        for marks, after in pairwise(rounds)
    ]
    return [median(times) for times in zip(*by_round, strict=True)]


def _plain_and_auto(engine: EngineCore, sizes: Sizes, settings: dict[str, Any]) -> tuple[Stats, Stats]:
    run = partial(engine.generate, passes.prompt(sizes.context), max_new_tokens=sizes.auto_tokens, **settings)
    run(speculate="auto")  # The planner learns the costs, and how often drafts are right.
    auto = run(speculate="auto").stats
    return run(speculate=0).stats, auto


def rounds(block: bool, sizes: Sizes) -> Iterator[Rows]:
    name = "dflash" if block else sizes.draft_shape
    with open_engine(sizes, "bfloat16", name) as engine:
        table = [[f'"auto" with {name}', "plain, tokens/s", '"auto"', "speed-up", "tokens a round"]]
        for text, settings in (("unpredictable text", _UNLIKELY), ("predictable text", _LIKELY)):
            without, auto = _plain_and_auto(engine, sizes, settings)
            speeds = (f"{stats.tokens_per_second:.1f}" for stats in (without, auto))
            speed_up = auto.tokens_per_second / without.tokens_per_second
            table.append([text, *speeds, f"{speed_up:.2f}", f"{mean(auto.round_lengths):.2f}"])
        yield table

        token = 1 / without.tokens_per_second
        header = [f"nodes, drafted by {name}", "round, ms", "drafter", "target", "host", "plain rounds"]
        table = [header + [f"projection: tokens/s at {_PUBLISHED_ACCEPTANCE} a round"] * block]
        for nodes in sizes.nodes:
            whole, drafter, target = _round_times(engine, sizes, nodes)
            times = (f"{part * 1e3:.2f}" for part in (whole, drafter, target, whole - drafter - target))
            projection = f"{_PUBLISHED_ACCEPTANCE / whole:.0f}" if nodes >= 16 else ""
            table.append([str(nodes), *times, f"{whole / token:.2f}"] + [projection] * block)
        yield table


def other_layers(shape: str, sizes: Sizes) -> Iterator[Rows]:
    shape, count = ("tiny-hybrid", 2) if sizes.shape == "tiny" else (shape, 8)
    options = {
        "random_weights": shape,
        "backend": "triton",
        "device": sizes.device,
        "quantize": "int8",
        "max_context": 2048,
        "max_batch": sizes.large_batch,  # The default would depend on the memory that other stages leave.
    }
    with random_model.open_engine(options, layers=count) as engine:
        _, *rows = layers.figures(engine, sizes.repeats, sizes.context, sizes.tokens, sizes.rows)
    yield [[f"{shape}, {count} layers in int8", "median"], *rows]


def thread_counts(cores: int) -> list[int]:
    """Returns the powers of two below the number of cores, and that number."""
    return [1 << power for power in range((cores - 1).bit_length())] + [cores]


def _cpu_figures(engine: EngineCore, sizes: Sizes) -> list[str]:
    target = engine.target
    prompt = min(sizes.prompt, _CPU_PROMPT)
    chain = passes.ChainPass(target, prompt + _CPU_ROWS)
    measures = {
        "plain": passes.decoding(engine, 1, min(sizes.tokens, _CPU_TOKENS)),
        "prefill": passes.prefill(engine, prompt),
        "one row": chain.timer(1, prompt),
        "rows": chain.timer(_CPU_ROWS, prompt),
    }
    found = medians(measures, 1)
    return [
        f"{found['plain']:.1f}",
        f"{found['plain'] * bytes_per_pass(target, 1) / 1e9:.1f}",
        f"{found['prefill']:.0f}",
        f"{found['rows'] / found['one row']:.2f}",
    ]


def cpu(sizes: Sizes) -> Iterator[Rows]:
    from specfast.backends.cpu.backend import CpuBackend  # Only this stage needs the C++ extension.

    options = {"random_weights": sizes.draft_shape, "backend": "cpu", "quantize": "int8", "max_context": 256}
    packer = CpuBackend(float32=False, threads=machine.cores())
    header = ["threads", "plain, tokens/s", "its GB/s", "prefill, tokens/s", f"{_CPU_ROWS} rows over 1"]
    table = [header]
    # All cores pack the weights, which would take one thread longer than all the timings together.
    with patch.object(CpuBackend, "pack", packer.pack):
        for threads in thread_counts(packer.threads):
            with random_model.open_engine({**options, "threads": threads}, layers=sizes.layers) as engine:
                table.append([str(threads), *_cpu_figures(engine, sizes)])
    yield [[f"{sizes.draft_shape} in int8, on"], [describe(packer)]]
    yield table


STAGES: dict[str, Callable[[Sizes], Iterator[Rows]]] = {
    "bfloat16": partial(plain, "bfloat16"),
    "dflash": partial(rounds, True),
    "int4": partial(plain, "int4"),
    "scale": scale,
    "cold-start": cold_start,
    "draft-model": partial(rounds, False),
    "int8": partial(plain, "int8"),
    "transformers": transformers,
    "recurrence": partial(other_layers, "qwen3.5-4b"),
    "experts": partial(other_layers, "qwen3-30b-a3b"),
    "cpu": cpu,  # This is last, so that no other stage's imports take a core from it.
}
