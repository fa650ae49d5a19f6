"""Compares each weight format's predictions on a text with float32's, and llama.cpp's formats too."""

import math
from pathlib import Path
from typing import Annotated, Any

import measure
import torch
import typer
from measure import DEFAULT_MODEL
from peers.llama_cpp import Build, Folder

from specfast import PromptError, SettingError
from specfast.engine.core import EngineCore
from specfast.settings import EngineArgs, integer
from specfast.text.reader import read_text
from specfast.utils import machine

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "as stored": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def cut(engine: EngineCore, text: str, count: int, length: int) -> torch.Tensor:
    """Cuts the text into [windows, length] tokens. Each window starts as a text does."""
    if engine.text_tokenizer is None:
        raise PromptError("this model has no tokenizer to read the text with")
    if length > engine.max_context:
        raise SettingError(f"--window is {length}, but the context is {engine.max_context}")
    start = engine.text_tokenizer.encode("")
    ids = engine.text_tokenizer.encode(text, add_special_tokens=False)
    room = length - len(start)
    if len(ids) < room:
        raise PromptError(f"the text has {len(ids)} tokens, too few for a --window of {length}")
    return torch.tensor([start + ids[i * room : (i + 1) * room] for i in range(min(count, len(ids) // room))])


def predict(engine: EngineCore, windows: torch.Tensor) -> torch.Tensor:
    """Returns the log-probabilities in each window's second half, which is what llama.cpp scores."""
    target = engine.target
    return torch.cat(
        [
            target.decoder.logits[: stop - first].log_softmax(-1).cpu()
            for window in windows.tolist()
            for first, stop in target.runner.teacher_force(window[:-1], start=len(window) // 2)
        ]
    )


@app.command(help=__doc__)
def main(
    text: Annotated[Path, typer.Argument(help="A text file, or - for stdin.")],
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    windows: Annotated[int, typer.Option(help="Stretches of text, each scored from a fresh start.")] = 8,
    window: Annotated[int, typer.Option(help="Tokens in each.")] = 512,
    llama_cpp: Folder = None,
    gguf: Annotated[
        list[Path] | None, typer.Option(help="The model, for us and llama.cpp. Can be repeated.", exists=True)
    ] = None,
) -> None:
    contents = read_text(text)
    windows = integer("--windows", windows, 1)
    window = integer("--window", window, 4)
    if llama_cpp and not gguf:
        raise SettingError("--llama-cpp needs a --gguf")
    perplexities: list[float] = []

    def show(name: str, size: int, divergence: float, perplexity: float) -> None:
        perplexities.append(perplexity)
        print(
            f"{name:40} {size / 1e9:5.2f} GB  KL divergence {divergence:.6f}  perplexity {perplexity:7.3f}"
            f"  over float32 {perplexity / perplexities[0]:.4f}",
            flush=True,
        )

    runs = [(name, {"model": model, **options}) for name, options in FORMATS.items()]
    for name, options in [*runs, *((file.name, {"model": file}) for file in gguf or ())]:
        with EngineCore(EngineArgs(draft=None, prefix_cache=False, **options)) as engine:
            if name == "float32":
                ids = cut(engine, contents, windows, window)
            predicted = predict(engine, ids)
            size = engine.target.decoder.weights.bytes_per_pass
        if name == "float32":
            exact = predicted
        divergence = float((exact.exp() * (exact - predicted)).sum(-1).mean())
        show(
            name,
            size,
            divergence,
            math.exp(-predicted.gather(1, ids[:, window // 2 + 1 :].reshape(-1, 1)).mean()),
        )
    if llama_cpp and gguf:
        build = Build(llama_cpp, machine.cores())
        for file in gguf:
            show(f"{file.name} in the peer", file.stat().st_size, *build.divergence(file, ids, exact))


if __name__ == "__main__":
    measure.run(app)
