"""Reports plain decoding and the cost of a pass on random weights, which cannot show speculation's gain."""

import copy
from collections.abc import Callable
from typing import Any

import passes
import torch
from measure import medians
from peers import hugging_face
from random_model import config_of
from rich.console import Console
from rich.table import Table
from tables import new_table, rows_label

from specfast import SettingError
from specfast.bench.hardware import Bandwidth, bytes_per_pass, describe
from specfast.engine.core import EngineCore
from specfast.engine.loop import EngineLoop
from specfast.engine.stepper import Stepper
from specfast.models.decoder import Decoder
from specfast.models.shapes import tensor_shapes
from specfast.runtime.target import Target
from specfast.utils import machine

_PROMPT_LENGTH = 128
_ROWS = (1, 2, 4, 8, 16, 32, 64)
_CONTEXTS = (128, 4096, 32768)


def _without_graphs(engine: EngineCore) -> EngineCore:
    """Returns an engine with the same weights and cache, which launches each kernel from Python."""
    from specfast.backends.triton.backend import TritonBackend

    target = engine.target
    twin = copy.copy(engine)
    graphed = target.decoder
    backend = TritonBackend(graphed.backend.device, graphed.backend.dtype, None)
    decoder = Decoder(graphed.config, graphed.weights, backend, graphed.batch, graphed.context)
    twin._loop = EngineLoop(Stepper(Target(decoder, target.pool), None))
    return twin


def _transformers(shape: str, target: Target, tokens: int, temperature: float) -> Callable[[], float] | None:
    """Returns a measure of transformers' speed, or None if there is no room for a second model."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    device = target.decoder.backend.device
    config = target.decoder.config
    dtype = torch.bfloat16 if device.type == "cpu" else target.decoder.backend.dtype
    numbers = sum(torch.Size(each).numel() for each in tensor_shapes(config).values())
    if machine.free_memory(device) < 1.2 * numbers * dtype.itemsize:
        return None
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config_of(shape)), dtype=dtype).eval()
    return lambda: hugging_face.generate(model, passes.prompt(_PROMPT_LENGTH), tokens, temperature).answer


def _plain_decoding(engine: EngineCore, options: dict[str, Any], repeats: int) -> Table:
    target = engine.target
    tokens = options["max_new_tokens"]
    settings = {name: options[name] for name in ("temperature", "seed")}
    engines = {"specfast": engine}
    if getattr(target.backend, "graphs", None):
        engines["specfast, no CUDA graphs"] = _without_graphs(engine)
    ours = {name: passes.decoding(one, _PROMPT_LENGTH, tokens, **settings) for name, one in engines.items()}
    bandwidth = Bandwidth(target.decoder.backend)
    peer = _transformers(options["random_weights"], target, tokens, options["temperature"])
    found = medians({**ours, "bandwidth": bandwidth.measure, **({"peer": peer} if peer else {})}, repeats)

    ceiling = found["bandwidth"] / bytes_per_pass(target, _PROMPT_LENGTH + tokens / 2)
    share = f"of a measured {found['bandwidth'] / 1e9:.1f} GB/s"
    table = new_table("plain decoding", "tokens/s", share)
    for name in ours:
        table.add_row(name, f"{found[name]:.1f}", f"{found[name] / ceiling:.0%}")
    table.add_row("transformers, not quantised", f"{found['peer']:.1f}" if peer else "no room")
    return table


def _passes(engine: EngineCore, repeats: int) -> Table:
    contexts = [context for context in _CONTEXTS if context + _ROWS[-1] <= engine.max_context]
    chain = passes.ChainPass(engine.target, contexts[-1])
    found = medians({(rows, at): chain.timer(rows, at) for at in contexts for rows in _ROWS}, repeats)
    table = new_table("ms per pass", *(f"behind {context} tokens" for context in contexts))
    for rows in _ROWS:
        cells = (f"{found[rows, at] * 1e3:.2f} ({found[rows, at] / found[1, at]:.2f}x)" for at in contexts)
        table.add_row(rows_label(rows), *cells)
    return table


def report(engine: EngineCore, options: dict[str, Any], repeats: int, console: Console) -> None:
    tokens = options["max_new_tokens"]
    needed = _PROMPT_LENGTH + max(tokens, _ROWS[-1])
    if engine.max_context < needed:
        raise SettingError(f"timing needs a --max-context of {needed} or more")
    console.print(
        f"{options['random_weights']} with random weights, {options['quantize'] or 'not quantised'}"
    )
    console.print(describe(engine.target.decoder.backend))
    console.print(_plain_decoding(engine, options, repeats))
    console.print(_passes(engine, repeats))
    console.print("Random weights cannot show what speculation gains, so it is not timed.")
