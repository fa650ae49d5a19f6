"""Compares each weight format's perplexity on a text with float32's."""

import math
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import measure
import typer
from measure import DEFAULT_MODEL, target_of

from specfast import Engine, PromptError
from specfast.settings import integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "as stored": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def perplexity(engine: Engine, text: str, windows: int, window: int) -> float:
    if engine.tokenizer is None:
        raise PromptError("this model has no tokenizer to read the text with")
    ids = engine.tokenizer.encode(text, verbose=False)[: windows * window]
    if len(ids) < 2:
        raise PromptError("the text needs at least two tokens")
    starts = range(0, len(ids), window)
    return math.exp(-fmean(score for start in starts for score in engine.score(ids[start : start + window])))


@app.command(help=__doc__)
def main(
    text: Annotated[Path, typer.Argument(help="A UTF-8 text file.", exists=True, dir_okay=False)],
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    windows: Annotated[int, typer.Option(help="Stretches of text, each scored from a fresh start.")] = 8,
    window: Annotated[int, typer.Option(help="Tokens in each.")] = 512,
) -> None:
    try:
        contents = text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PromptError(f"{text} is not UTF-8") from error
    windows, window = integer("--windows", windows, 1), integer("--window", window, 2)
    results = {}
    for name, options in FORMATS.items():
        with Engine(model, draft=None, **options) as engine:
            results[name] = perplexity(engine, contents, windows, window)
            size = target_of(engine).decoder.weights.bytes_per_pass
        ratio = results[name] / results["float32"]
        print(
            f"{name:10} {size / 1e9:5.2f} GB  perplexity {results[name]:7.3f}  over float32 {ratio:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    measure.run(app)
