"""What the command line and the benchmarks share: the engine's flags, and how a command ends."""

import os
import re
import sys
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from specfast.errors import SettingError, SpecfastError
from specfast.parallel import launch
from specfast.settings import NAMED_RULES, AcceptanceHead, Speculate, Tree
from specfast.terminal import harmless

if TYPE_CHECKING:
    from specfast.engine import Engine


def option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


_HEAD = "head:"
SPECULATE = "auto, a draft length (0 is plain), heuristic, block, tree:NODES or head:PATH."

Model = Annotated[str, typer.Argument(help="A hub id or a folder.")]
Draft = Annotated[str, option("Speculation", "auto, lookup, none, or a drafter's hub id or folder.")]
StopThreshold = Annotated[
    float | None, option("Speculation", "For a head: the risk at which a draft ends. By default 0.7.")
]
Bound = Annotated[
    tuple[int, int] | None,
    option("Speculation", "For a head: the fewest and the most tokens. By default 2 20."),
]
Acceptance = Annotated[str, option("Speculation", "match (the same text as plain decoding) or rejection.")]
Quantize = Annotated[str | None, option("Engine", "int8 or int4. Without it, the weights stay as stored.")]
Dtype = Annotated[str, option("Engine", "auto, bfloat16, float16 or float32.")]
Device = Annotated[str, option("Engine", "auto, cpu, cuda, cuda:N or mps.")]
Backend = Annotated[str, option("Engine", "auto, cpu (C++), triton (GPU) or reference (eager PyTorch).")]
MaxContext = Annotated[int | None, option("Engine", "The most tokens of prompt and output together.")]
CacheTokens = Annotated[
    int | None, option("Engine", "Tokens in the KV cache. By default, a context or more.")
]
MaxBatch = Annotated[int, option("Engine", "The most requests that run at once.")]
PrefixCache = Annotated[bool, option("Engine", "Reuse the start of a prompt that is still cached.")]
CudaGraphs = Annotated[bool, option("Engine", "On a GPU, replay each pass as a CUDA graph.")]
TensorParallel = Annotated[int, option("Engine", "Share the model among N processes of torchrun.")]
Threads = Annotated[int | None, option("Engine", "By default, one for each core.")]
Revision = Annotated[str | None, option("Engine", "The model's branch, tag or commit on the hub.")]
Temperature = Annotated[float, option("Sampling", "0 always takes the likeliest token.")]
TemplateKwargs = Annotated[str, option("Prompt", "Variables for the template.", metavar="JSON")]
TopK = Annotated[int, option("Sampling", "Keep the K likeliest tokens. 0 is off.")]
TopP = Annotated[float, option("Sampling", "Keep the likeliest tokens up to this much probability.")]
MinP = Annotated[float, option("Sampling", "Drop tokens below this share of the likeliest one.")]
Seed = Annotated[int | None, option("Sampling", "Repeats a sampled run.")]
RepetitionPenalty = Annotated[float, option("Sampling", "Above 1, discourages any token seen so far.")]
PresencePenalty = Annotated[float, option("Sampling", "Taken off each token that is in the output.")]
FrequencyPenalty = Annotated[float, option("Sampling", "Taken off for each time that it is there.")]
Speculation = Annotated[str, option("Speculation", SPECULATE)]
MaxNewTokens = Annotated[int, option("Output", "The most tokens to generate.")]

_ENGINE_FLAGS = (
    "quantize",
    "dtype",
    "device",
    "backend",
    "max_context",
    "cache_tokens",
    "max_batch",
    "prefix_cache",
    "cuda_graphs",
    "tensor_parallel",
    "threads",
    "revision",
)


def open_engine(flags: dict[str, Any]) -> "Engine":
    from specfast.engine import Engine

    needless = flags["draft"] == "auto" and flags.get("speculate") == "0"
    draft = None if needless or flags["draft"].lower() == "none" else flags["draft"]
    return Engine(
        flags["model"], draft=draft, **{name: flags[name] for name in _ENGINE_FLAGS if name in flags}
    )


def parse_speculate(texts: Sequence[str], flags: dict[str, Any]) -> list[Speculate]:
    for_heads = {name: flags[name] for name in ("stop_threshold", "bound") if flags[name] is not None}
    if for_heads and not any(text.startswith(_HEAD) for text in texts):
        raise SettingError("--stop-threshold and --bound go with --speculate head:PATH")

    def parse(text: str) -> Speculate:
        if text in NAMED_RULES:
            return cast(Speculate, text)
        if text.startswith(_HEAD):
            return AcceptanceHead(text.removeprefix(_HEAD), **for_heads)
        if found := re.fullmatch(r"(tree:)?(-?\d{1,9})", text):
            return Tree(int(found[2])) if found[1] else int(found[2])
        raise SettingError(f"--speculate takes {SPECULATE} Not {text!r}.")

    return [parse(text) for text in texts]


def say(message: object) -> None:
    print("specfast:", harmless(" ".join(str(message).splitlines())), file=sys.stderr)


def run(app: typer.Typer, name: str | None = None) -> None:
    """Errors and warnings take one line. Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app(prog_name=name)
    except (SpecfastError, OSError) as error:
        if launch.rank():  # rank 0 most likely reports the same, and torchrun then ends this process
            time.sleep(5)
        say(f"error: {error}")
        sys.exit(1)
