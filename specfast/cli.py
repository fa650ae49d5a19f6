"""The `specfast` command. Nothing here imports PyTorch before the arguments have been checked."""

import dataclasses
import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from specfast import flags
from specfast.errors import PromptError, SettingError
from specfast.flags import option
from specfast.parallel import launch
from specfast.prompt_files import decode, read_conversations
from specfast.results import Result
from specfast.saving import staged
from specfast.settings import MAX_HEAD_BLOCKS, Settings, integer
from specfast.terminal import Printer

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _specfast() -> None:
    """Speculative decoding that is exact, fast and needs no tuning."""


@app.command()
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")],
    raw: Annotated[bool, option("Prompt", "Do not apply the model's chat template.", "--raw")] = False,
    chat_template_kwargs: Annotated[
        str, option("Prompt", "Variables for the template.", metavar="JSON")
    ] = "{}",
    max_new_tokens: flags.MaxNewTokens = 256,
    stop: Annotated[list[str] | None, option("Output", "End before this text. Can be repeated.")] = None,
    stop_token_ids: Annotated[
        list[int] | None, option("Output", "End at this token. Can be repeated.")
    ] = None,
    ignore_eos: Annotated[
        bool, option("Output", "Go on past the model's end token.", "--ignore-eos")
    ] = False,
    skip_special_tokens: Annotated[bool, option("Output", "Leave special tokens out of the text.")] = True,
    as_json: Annotated[
        bool, option("Output", "Print the whole result as one JSON object.", "--json")
    ] = False,
    logprobs: Annotated[
        int | None, option("Output", "With --json: log-probabilities, and N alternatives.")
    ] = None,
    temperature: flags.Temperature = 0.0,
    top_k: Annotated[int, option("Sampling", "Keep the K likeliest tokens. 0 is off.")] = 0,
    top_p: Annotated[
        float, option("Sampling", "Keep the likeliest tokens up to this much probability.")
    ] = 1.0,
    min_p: Annotated[float, option("Sampling", "Drop tokens below this share of the likeliest one.")] = 0.0,
    seed: Annotated[int | None, option("Sampling", "Repeats a sampled run.")] = None,
    repetition_penalty: Annotated[
        float, option("Sampling", "Above 1, discourages any token seen so far.")
    ] = 1.0,
    presence_penalty: Annotated[
        float, option("Sampling", "Taken off each token that is in the output.")
    ] = 0.0,
    frequency_penalty: Annotated[
        float, option("Sampling", "Taken off for each time that it is there.")
    ] = 0.0,
    logit_bias: Annotated[list[str] | None, option("Sampling", "Can be repeated.", metavar="ID=BIAS")] = None,
    draft: flags.Draft = "auto",
    speculate: Annotated[str, option("Speculation", flags.SPECULATE)] = "auto",
    stop_threshold: flags.StopThreshold = None,
    bound: flags.Bound = None,
    acceptance: flags.Acceptance = "match",
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    max_context: flags.MaxContext = None,
    cache_tokens: flags.CacheTokens = None,
    cuda_graphs: flags.CudaGraphs = True,
    tensor_parallel: flags.TensorParallel = 1,
    threads: flags.Threads = None,
    revision: flags.Revision = None,
) -> None:
    """Answer one prompt. On a terminal, tokens accepted from a draft are green."""
    settings = _settings(context.params)
    if logprobs is not None and not as_json:
        raise SettingError("--logprobs are only shown with --json")
    text, leads = prompt, tensor_parallel == 1 or launch.rank() == 0  # only rank 0's prompt counts
    if prompt == "-" and leads:
        text = decode(sys.stdin.buffer.read() if sys.stdin else b"", "stdin")
    if not text:
        raise PromptError("the prompt is empty: give at least one token")
    needs_no_drafter = settings["speculate"] == 0 and draft == "auto"

    with flags.open_engine({**context.params, "draft": "none" if needs_no_drafter else draft}) as engine:
        chat = not raw and engine.tokenizer is not None and engine.tokenizer.chat_template
        printer = Printer(sys.stdout)
        try:
            for chunk in engine.stream([{"role": "user", "content": text}] if chat else text, **settings):
                if leads and not as_json:
                    printer.show(chunk)
        finally:
            printer.end_line()
    assert chunk.result
    if not leads:
        return
    if as_json:
        print(json.dumps(dataclasses.asdict(chunk.result)), flush=True)
    print(_summary(chunk.result, sampled=temperature > 0), file=sys.stderr)


@app.command()
def train_head(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The target: a hub id or a folder.")],
    prompts: Annotated[Path, typer.Option(help="JSONL, JSON, or text with a prompt on each line.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the head.")],
    draft: Annotated[str, typer.Option(help="The draft model: auto, a hub id or a folder.")] = "auto",
    max_samples: Annotated[int | None, option("Training", "Take only the first so many prompts.")] = None,
    max_new_tokens: Annotated[int, option("Training", "The longest answer.")] = 256,
    temperature: Annotated[float, option("Training", "The one that you will generate at.")] = 1.0,
    layers: Annotated[int, option("Training", "How often the head applies its block.")] = 3,
    epochs: Annotated[int, option("Training", "Passes over the examples.")] = 3,
    seed: Annotated[int, option("Training", "For the answers, the labels and the order.")] = 0,
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    max_context: flags.MaxContext = None,
    threads: flags.Threads = None,
    revision: flags.Revision = None,
) -> None:
    """Train an acceptance head for --speculate head:PATH, on the target's answers to your prompts."""
    recipe = {name: context.params[name] for name in ("max_new_tokens", "temperature", "seed")}
    Settings.of(recipe)
    recipe["layers"] = integer("--layers", layers, 0, MAX_HEAD_BLOCKS)
    recipe["epochs"] = integer("--epochs", epochs, 1)
    if draft.lower() in ("lookup", "none"):
        raise SettingError("a head is trained for a draft model: name one with --draft")
    conversations = read_conversations(prompts)
    if max_samples is not None:
        del conversations[integer("--max-samples", max_samples, 2) :]
    if len(conversations) < 2:
        raise PromptError(f"{prompts} has one prompt, but at least one more is needed to score the head on")
    out = Path(os.path.expanduser(out))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SettingError(f"{out} already exists: give --out a new or empty folder")

    with staged(out) as folder, flags.open_engine(context.params) as engine:
        from specfast.heads import files, train

        head, score = train.train(engine, conversations, **recipe)
        files.save(
            head, folder, {"target": model, "draft": engine._drafter_name, **recipe, **score._asdict()}
        )
    print(
        f"trained on {score.examples} examples; the loss on {score.held_out_examples} held-out ones is"
        f" {score.held_out_loss:.3f}, against {score.constant_loss:.3f} for a constant\nsaved in {out}"
    )
    if score.held_out_loss >= score.constant_loss:
        flags.say("warning: the head has learnt nothing that holds on other prompts: give it more of them")


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = {field.name: given[field.name] for field in dataclasses.fields(Settings)}
    (settings["speculate"],) = flags.parse_speculate([given["speculate"]], given)
    try:
        pairs = (pair.split("=") for pair in given["logit_bias"] or ())
        settings["logit_bias"] = {int(token): float(bias) for token, bias in pairs}
    except ValueError as error:
        raise SettingError("--logit-bias takes ID=BIAS, such as 504=-2.5") from error
    try:
        settings["chat_template_kwargs"] = json.loads(given["chat_template_kwargs"])
    except ValueError as error:
        raise SettingError(f"--chat-template-kwargs is not JSON: {error}") from error
    Settings.of(settings)  # a mistake should not have to wait for the model
    return settings


def _summary(result: Result, sampled: bool) -> str:
    stats = result.stats
    facts = [
        f"{len(result.token_ids)} tokens" + (" (limit reached)" if result.finish_reason == "length" else ""),
        f"{stats.tokens_per_second:.1f} tokens/s",
        f"first token in {stats.time_to_first_token:.2f} s",
        f"{stats.accepted}/{stats.drafted} drafted tokens accepted",
    ]
    return ", ".join([*facts, f"seed {result.seed}"] if sampled else facts)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal's encoding may lack what the model writes
    flags.run(app, "specfast")
