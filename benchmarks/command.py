"""Times whole commands, from the start of the process to its exit, against ik_llama.cpp's quickest way."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import measure
import report
import typer
from peers.llama_cpp import IkBuild, IkLlamaCpp, PeerSettings
from tables import new_table

from specfast import SpecfastError
from specfast.backends.select import pick_threads
from specfast.cli.flags import open_engine

_PROMPT = "Explain why the sea is salty, and why most lakes are not."

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _seconds(command: Callable[[], object]) -> float:
    start = time.perf_counter()
    command()
    return time.perf_counter() - start


def _generate(flags: list[str], tokens: int) -> None:
    command = (
        sys.executable,
        "-m",
        "specfast",
        "generate",
        *flags,
        "--ignore-eos",
        f"--max-new-tokens={tokens}",
    )
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SpecfastError(f"our command failed: {done.stderr.strip()}")


@app.command(help=__doc__)
def main(
    context: typer.Context,
    ik_llama_cpp: Annotated[Path, typer.Option(help="The folder of an ik_llama.cpp build.", file_okay=False)],
    gguf: Annotated[Path, typer.Option(help="The model, for the peer.", exists=True)],
    draft_gguf: Annotated[Path | None, typer.Option(help="Its draft model.", exists=True)] = None,
    peer_setting: PeerSettings = None,
    model: Annotated[str, typer.Option(help="The model, for us.")] = measure.DEFAULT_MODEL,
    quantize: Annotated[str | None, typer.Option(help="int8 or int4.")] = None,
    tokens: Annotated[int, typer.Option(help="The length of the longer answer.", min=2)] = 100,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    build = IkBuild(ik_llama_cpp, pick_threads(None, parallel=False))
    build.check(gguf)
    flags = [model, _PROMPT, *([f"--quantize={quantize}"] if quantize else [])]
    with open_engine(
        {"model": model, "quantize": quantize, "draft": "auto"}
    ) as engine:  # This is our first start.
        prompt = engine.encoder.encode([{"role": "user", "content": _PROMPT}], {}, room=tokens)
        peer = IkLlamaCpp(build, engine.text_tokenizer, {**context.params, "temperature": 0, "seed": 0})
    repacking = peer.loading

    def run_peer(setting: str, repack: bool, length: int) -> None:
        peer.loading = repacking if repack else ""
        peer.run(setting, prompt, length)

    table = new_table("median seconds", "ours", "theirs", "ratio", "its setting")
    for length in (1, tokens):
        ways = {
            setting + (", repacked" if repack else ""): partial(run_peer, setting, repack, length)
            for setting in ("plain", *(peer.candidates if length > 1 else ()))
            for repack in (True, False)
        }
        best = min(ways, key=lambda way: _seconds(ways[way]))
        turns = [(_seconds(partial(_generate, flags, length)), _seconds(ways[best])) for _ in range(repeats)]
        ours, theirs = map(median, zip(*turns, strict=True))
        table.add_row(f"an answer of {length}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}", best)
    report.console.print(table)


if __name__ == "__main__":
    measure.run(app)
