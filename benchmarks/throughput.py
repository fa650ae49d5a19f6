"""Times plain against speculative decoding, prompt by prompt, and checks that their tokens are equal."""

import platform
import signal
import warnings
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import measure
import named_sets
import random_model
import random_report
import report
import typer
from measure import DEFAULT_MODEL
from peers.comparison import Comparison
from peers.llama_cpp import Folder, IkFolder, PeerSettings
from results import PROMPT_TOKENS, Results

from specfast import SettingError, SpecfastError
from specfast.bench.hardware import describe
from specfast.bench.turns import PLAIN, Turn, run_turns
from specfast.cli import flags
from specfast.settings import Settings, integer
from specfast.utils.saving import staged

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for name in ("specfast", "torch", "triton", "transformers"):
        found[name] = next(
            (package.version for package in metadata.distributions(name=name)), "not installed"
        )
    return found


@app.command(help=__doc__)
@flags.shared(
    "temperature",
    "Speculation",
    "Engine",
    without=("speculate", "max_batch", "prefix_cache", "tensor_parallel"),
    max_new_tokens=64,
)
def main(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(help="Any model. By default SmolLM2-1.7B-Instruct.", show_default=False)
    ] = DEFAULT_MODEL,
    random_weights: random_model.Shape = None,
    dataset: Annotated[
        str | None, typer.Option(help=f"A file of prompts, or one of {', '.join(named_sets.SETS)}.")
    ] = None,
    thinking: Annotated[bool, typer.Option(help="For a chat template that has such a switch.")] = False,
    as_json: Annotated[
        Path | None, typer.Option("--json", help="Save the results, for report.py.", dir_okay=False)
    ] = None,
    plot: report.Plot = None,
    against: Annotated[
        str, typer.Option(help="Peers, joined by commas: ik_llama.cpp, llama.cpp, transformers.")
    ] = "",
    llama_cpp: Folder = None,
    ik_llama_cpp: IkFolder = None,
    gguf: Annotated[Path | None, typer.Option(help="The model, for those two.", exists=True)] = None,
    draft_gguf: Annotated[Path | None, typer.Option(help="Its draft model.", exists=True)] = None,
    peer_setting: PeerSettings = None,
    prompt_tokens: Annotated[int, typer.Option(help="For the prefill against peers.", min=1)] = PROMPT_TOKENS,
    max_samples: Annotated[int, typer.Option(help="The most prompts; with random weights, timings.")] = 24,
    seed: Annotated[int, typer.Option(help="For the order of the prompts, and for sampling.")] = 0,
    speculate: Annotated[
        list[str] | None, flags.option("Speculation", flags.SPECULATE + " Can be repeated.")
    ] = None,
    **shared: Any,
) -> None:
    common = {name: context.params[name] for name in ("seed", "max_new_tokens", "temperature", "acceptance")}
    common["chat_template_kwargs"] = {"enable_thinking": thinking}
    names = list(dict.fromkeys([PLAIN, *(speculate or ["auto"])]))
    rules = flags.parse_speculate(names, context.params)
    modes = {name: {**common, "speculate": rule} for name, rule in zip(names, rules, strict=True)}
    for mode in modes.values():
        Settings.of(mode)
    integer("--max-new-tokens", shared["max_new_tokens"], 2)
    samples = integer("--max-samples", max_samples, 1)
    if random_weights:
        if dataset or as_json or plot or against:
            raise SettingError("--random-weights does not go with --dataset, --json, --plot or --against")
        with random_model.open_engine(context.params) as engine:
            return random_report.report(engine, context.params, min(samples, 7), report.console)

    conversations = named_sets.pick(dataset, samples, seed)
    comparison = Comparison(context.params)
    turns: list[Turn] = []
    prefill: dict[str, list[float]] = {}
    cut_short: BaseException | None = None
    with report.plotter(plot) as draw:
        with (
            staged(as_json) if as_json else nullcontext() as staging,
            flags.open_engine({**context.params, "prefix_cache": False}) as engine,
        ):
            try:
                comparison.start(engine, engine.target.decoder.backend.device, modes[PLAIN], conversations)
                turns += run_turns(engine, conversations, modes, comparison.answer)
                prefill = comparison.prefill(engine, min(samples, 3))
            except (KeyboardInterrupt, Exception) as error:
                if not turns:
                    raise
                cut_short = error
            options = {**context.params, "drafter": engine.drafter_name}
            hardware = describe(engine.target.decoder.backend)
            peers = {name: peer.description for name, peer in comparison.peers.items()}
            results = Results(options, hardware, versions(), turns, peers, prefill)
            if staging:
                results.save(staging)
        report.show(results)
        draw([results])
    if cut_short:
        warnings.warn(
            f"the run was cut short: these are the {len(turns)} turns that it finished", stacklevel=1
        )
        raise cut_short

    promised = engine.backend_name != "reference" and (
        shared["acceptance"] == "match" or not shared["temperature"]
    )
    if promised and any(turn.changed for turn in turns):
        raise SpecfastError("speculation changed the output, which is a bug in specfast")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A job's time limit keeps its turns too.
    measure.run(app)
