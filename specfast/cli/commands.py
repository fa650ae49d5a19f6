"""Defines the subcommands. Nothing here imports PyTorch before the arguments have been checked."""

import dataclasses
import io
import json
import os
import re
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import specfast
from specfast.bench.prompts import OWN_PROMPTS, mixed
from specfast.cli import batch as batching
from specfast.cli import chat as chatting
from specfast.cli import flags, terminal
from specfast.cli.flags import option
from specfast.cli.foreign_flags import Commands
from specfast.cli.terminal import Printer, readable_answer, say, summary
from specfast.distributed import launch
from specfast.errors import ConstraintError, PromptError, SettingError, SpecfastError
from specfast.settings import MAX_HEAD_BLOCKS, SAMPLING_DEFAULTS, Settings, integer, number
from specfast.text import reader
from specfast.text.prompt_files import Conversation, read_conversations
from specfast.text.reader import STDIN, display_name, read_text
from specfast.utils.saving import staged

app = typer.Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Raw = Annotated[bool, option("Prompt", "Do not apply the model's chat template.", "--raw")]
System = Annotated[str | None, option("Prompt", "A system prompt.")]
Prompts = Annotated[Path, typer.Option(help="JSONL, JSON, CSV, TSV, or a prompt on each line.")]


_PIPE_SECONDS = 10  # A parent program may leave a pipe open that it never writes to, so the wait must end.


def _with_piped_text(prompt: str, deadline: float) -> str:
    """Puts the text that is piped to the command, if there is any, before the prompt."""
    if not reader.is_piped():
        return prompt
    if not reader.stdin_is_ready(deadline - time.monotonic()):
        if not reader.is_in_pipeline():
            say("nothing has come on stdin, so the prompt stands alone; with - as the prompt, it waits")
            return prompt
        say("waiting for the text on stdin; if there is none, add </dev/null")
    piped = read_text(STDIN).strip("\n")
    return f"{piped}\n\n{prompt}" if piped.strip() else prompt


def _version(asked: bool) -> None:
    if asked:
        print(f"specfast {specfast.__version__}")
        raise typer.Exit


@app.callback()
def _specfast(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """Speculative decoding that is exact, fast and needs no tuning."""


# The help's table would cut that flag's name short.
@app.command(epilog="--no-skip-special-tokens keeps special tokens in the text.")
@flags.shared("Prompt", "Output", "Structure", "Sampling", "Speculation", "Engine")
def generate(
    context: typer.Context,
    model: flags.Model,
    prompt: Annotated[str, typer.Argument(help="The prompt. Piped text comes before it, or with - alone.")],
    raw: Raw = False,
    system: System = None,
    stop_token_ids: Annotated[
        list[int] | None, option("Output", "End at this token. Can be repeated.")
    ] = None,
    ignore_eos: Annotated[
        bool, option("Output", "Go on past the model's end token.", "--ignore-eos")
    ] = False,
    skip_special_tokens: Annotated[bool, typer.Option(hidden=True)] = True,
    as_json: Annotated[
        bool, option("Output", "Print the whole result as one JSON object.", "--json")
    ] = False,
    logprobs: Annotated[
        int | None, option("Output", "With --json: log-probabilities, and N alternatives.")
    ] = None,
    logit_bias: Annotated[list[str] | None, option("Sampling", "Can be repeated.", metavar="ID=BIAS")] = None,
    **shared: Any,
) -> None:
    """Answer one prompt. On a terminal, tokens accepted from a draft are green."""
    settings = flags.request_settings(context.params)
    if logprobs is not None and not as_json:
        raise SettingError("--logprobs are only shown with --json")
    if raw and system:
        raise SettingError("--system needs the chat template, which --raw leaves out")
    text = prompt
    is_driver = launch.is_driver(shared["tensor_parallel"])
    if prompt == STDIN and is_driver:
        text = read_text(STDIN)
    if not text:
        raise PromptError("the prompt is empty: give at least one token")

    started = time.monotonic()
    with flags.open_engine(context.params) as engine:
        if prompt != STDIN and is_driver:
            text = _with_piped_text(prompt, started + _PIPE_SECONDS)
        conversation = Conversation("", "", [], [text]).with_system(system)
        printer = Printer(sys.stdout, None if raw else readable_answer(engine.encoder, settings))
        try:
            for chunk in engine.stream(
                conversation.prompt([], None if raw else engine.text_tokenizer), **settings
            ):
                if is_driver and not as_json:
                    printer.show(chunk)
        except ConstraintError as error:
            if is_driver and as_json:
                print(json.dumps({**dataclasses.asdict(error.result), "error": str(error)}), flush=True)
            elif is_driver:
                printer.show_rest(error.text)
            raise
        finally:
            printer.end_line()
    assert chunk.result
    if not is_driver:
        return
    if as_json:
        print(json.dumps(dataclasses.asdict(chunk.result)), flush=True)
    print(summary(chunk.result, sampled=shared["temperature"] > 0), file=sys.stderr)


@app.command()
@flags.shared(
    "Prompt",
    "Sampling",
    "Speculation",
    "Engine",
    without=("max_batch", "tensor_parallel"),
    max_new_tokens=None,
    **dict.fromkeys(SAMPLING_DEFAULTS),  # These come from the checkpoint.
)
def chat(
    context: typer.Context,
    model: flags.Model,
    system: System = None,
    **shared: Any,
) -> None:
    """Talk to a model. /help lists the commands, and Ctrl-C stops an answer."""
    settings = flags.request_settings(context.params)
    with flags.open_engine({**context.params, "max_batch": 1}) as engine:
        chatting.chat(engine, system, settings)


@app.command()
@flags.shared("Prompt", "Output", "Structure", "Sampling", "Speculation", "Engine")
def batch(
    context: typer.Context,
    model: flags.Model,
    prompts: Prompts,
    out: Annotated[Path, typer.Option(help="A JSONL file. If it exists, the run goes on where it ended.")],
    raw: Raw = False,
    system: System = None,
    **shared: Any,
) -> None:
    """Answer a file of prompts, and write each answer as soon as it is done."""
    settings = flags.request_settings(context.params)
    if raw and system:
        raise SettingError("--system needs the chat template, which --raw leaves out")
    engine_flags = {
        name: context.params[name] for name in ("model", "adapter", "revision", "quantize", "dtype", "raw")
    }
    job = batching.Batch(read_conversations(prompts), system, settings, engine_flags, out)
    if job.left:
        with flags.open_engine(context.params) as engine:
            engine.executor.call(lambda: job.run(engine, None if raw else engine.text_tokenizer))
    if launch.is_driver(shared["tensor_parallel"]):
        job.report()


@app.command()
@flags.shared(
    "Prompt", "Sampling", "Speculation", "Engine", without=("seed",), **dict.fromkeys(SAMPLING_DEFAULTS)
)
def serve(
    context: typer.Context,
    model: flags.Model,
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        option("Server", "Guards all but /health. Can be repeated. By default $SPECFAST_API_KEY."),
    ] = None,
    max_queue: Annotated[int, option("Server", "The most requests that wait beside the batch.")] = 128,
    grace: Annotated[int, option("Server", "Seconds that requests get to finish after SIGTERM.")] = 25,
    served_model_name: Annotated[str | None, option("Server", "The model's name in the API.")] = None,
    chat_template: Annotated[Path | None, option("Server", "A Jinja file, for the model's own.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        option("Server", "Let pages of this origin, or * for all, call it. Can be repeated."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("Server", "Answer under this host name too, or * for all. Can be repeated.")
    ] = None,
    reasoning_budget: Annotated[int | None, option("Prompt", "The most tokens of reasoning.")] = None,
    **shared: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. The flags of a request's settings give its defaults."""
    defaults = flags.request_settings(context.params)
    for name, value, most in (
        ("--port", port, 65535),
        ("--max-queue", max_queue, 10**6),
        ("--grace", grace, 10**6),
    ):
        integer(name, value, 0, most)
    # Typer would split the variable at spaces, and take a blank one for no key.
    keys = api_key or list(filter(None, [os.environ.get("SPECFAST_API_KEY")]))
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise SettingError("--api-key must be ASCII without spaces, and not empty")
    hosts = [name.lower() for name in allow_host or ()]
    if wrong := [name for name in hosts if not re.fullmatch(r"\*|[\w.-]+|\[[\da-f:.]+\]", name)]:
        raise SettingError(
            f"--allow-host takes * or a name like llm.example.org, with no port, not {wrong[0]!r}"
        )
    origins = [origin.rstrip("/").lower() for origin in allow_origin or ()]
    if wrong := [origin for origin in origins if not re.fullmatch(r"\*|null|[\w+.-]+://[^/\s]+", origin)]:
        raise SettingError(
            f"--allow-origin takes * or an origin like http://localhost:3000, not {wrong[0]!r}"
        )
    template = None if chat_template is None else read_text(chat_template)
    try:
        from specfast.server import run
        from specfast.server.access import Access
    except ModuleNotFoundError as error:
        raise SpecfastError(f"the server needs {error.name}: pip install 'specfast[serve]'") from error
    with (
        run.bind(host, port) if launch.is_driver(shared["tensor_parallel"]) else nullcontext() as socket,
        flags.open_engine(context.params) as engine,
    ):
        if template is not None:
            engine.encoder.set_template(template)
        access = Access(keys, origins, hosts, bound_name=host.lower())
        run.serve(engine, served_model_name or model, socket, defaults, access, max_queue, grace)


@app.command()
@flags.shared(
    "temperature",
    "draft",
    "Engine",
    without=("max_batch", "prefix_cache", "tensor_parallel"),
    max_new_tokens=48,
)
def bench(
    context: typer.Context,
    model: flags.Model,
    prompts: Annotated[
        Path | None, typer.Option(help="Your own: JSONL, JSON, CSV, TSV, or one on each line.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="Start no further prompt after this long.")] = 45,
    **shared: Any,
) -> None:
    """Measure what speculation gains with this model on this machine, and what limits it."""
    common = {name: shared[name] for name in ("max_new_tokens", "temperature")}
    common |= {"seed": 0, "chat_template_kwargs": {"enable_thinking": False}}
    Settings.of(common)
    integer("--max-new-tokens", shared["max_new_tokens"], 2)
    number("--seconds", seconds, 0, 10**6)
    if shared["draft"].lower() == "none":
        raise SettingError("bench compares speculation with plain decoding, so --draft cannot be none")
    conversations = mixed(read_conversations(prompts or OWN_PROMPTS), seed=0)

    with flags.open_engine({**context.params, "prefix_cache": False}) as engine:
        from specfast.bench import diagnosis, hardware, turns

        modes = {turns.PLAIN: {**common, "speculate": 0}, diagnosis.AUTO: common}
        found = []
        deadline = time.monotonic() + seconds
        with closing(turns.run_turns(engine, conversations, modes)) as running:
            for turn in running:
                found.append(turn)
                if time.monotonic() > deadline:
                    break
        lines = [
            f"{model}, {shared['quantize'] or 'as stored'}, drafting by {engine.drafter_name}",
            hardware.describe(engine.target.decoder.backend),
            *diagnosis.diagnose(found, str(engine.drafter_name)),
        ]
    print(terminal.escape_controls("\n".join(lines)))


@app.command()
@flags.shared("quantize", "dtype", "device", "backend", "max_context", "threads", "revision", "adapter")
def train_head(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The target: a hub id or a folder.")],
    prompts: Prompts,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the head.")],
    draft: Annotated[str, typer.Option(help="The draft model: auto, a hub id or a folder.")] = "auto",
    max_samples: Annotated[int | None, option("Training", "Take only the first so many prompts.")] = None,
    max_new_tokens: Annotated[int, option("Training", "The longest answer.")] = 256,
    temperature: Annotated[float, option("Training", "The one that you will generate at.")] = 1.0,
    layers: Annotated[int, option("Training", "How often the head applies its block.")] = 3,
    epochs: Annotated[int, option("Training", "Passes over the examples.")] = 3,
    seed: Annotated[int, option("Training", "For the answers, the labels and the order.")] = 0,
    **shared: Any,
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
        raise PromptError(
            f"{display_name(prompts)} has one prompt, but at least one more is needed to score the head on"
        )
    out = Path(os.path.expanduser(out))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SettingError(f"{out} already exists: give --out a new or empty folder")

    with staged(out) as folder, flags.open_engine(context.params) as engine:
        from specfast.checkpoint import acceptance_head
        from specfast.training import train

        head, score = train.train(engine, conversations, **recipe)
        acceptance_head.save(
            head, folder, {"target": model, "draft": engine.drafter_name, **recipe, **score._asdict()}
        )
    print(
        f"trained on {score.examples} examples; the loss on {score.held_out_examples} held-out ones is"
        f" {score.held_out_loss:.3f}, against {score.constant_loss:.3f} for a constant\nsaved in {out}"
    )
    if score.held_out_loss >= score.constant_loss:
        say("warning: the head has learnt nothing that holds on other prompts: give it more of them")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal's encoding may lack what the model writes.
    terminal.run(app, "specfast")
