"""Declares once the flags that several commands and benchmarks share, and turns them into settings."""

import gc
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer

import specfast
from specfast.cli import terminal
from specfast.distributed import launch
from specfast.errors import SettingError
from specfast.settings import NAMED_RULES, EngineArgs, Settings, Speculate, parse_rule
from specfast.text.reader import read_text

if TYPE_CHECKING:
    from specfast.engine.core import EngineCore

Command = TypeVar("Command", bound=Callable[..., None])

_HEAD = "head:"
SPECULATE = "auto, a draft length (0 is plain), heuristic, block, tree:NODES or head:PATH."

Model = Annotated[str, typer.Argument(help="A hub id, a folder, a GGUF file or OWNER/REPO:Q4_K_M.")]

# Each panel of the help has its flags, with their types and their help.
_PANELS: dict[str, dict[str, tuple[Any, str]]] = {
    "Prompt": {"chat_template_kwargs": (str, "Variables for the template, as JSON.")},
    "Output": {
        "max_new_tokens": (int, "The most tokens. Without it: a whole answer, or 256 of raw text."),
        "min_new_tokens": (int, "The fewest."),
        "stop": (list[str] | None, "End before this text. Can be repeated."),
    },
    "Structure": {
        "json_schema": (str | None, "Answer in JSON of this schema, given as JSON or as a file."),
        "regex": (str | None, "Answer with a match of this regular expression."),
        "choice": (list[str] | None, "Answer with one of these texts. Repeat it for each."),
        "grammar": (Path | None, "Answer in the language of this file's Lark grammar."),
    },
    "Sampling": {
        "temperature": (float, "0 always takes the likeliest token."),
        "top_k": (int, "Keep the K likeliest tokens. 0 is off."),
        "top_p": (float, "Keep the likeliest tokens up to this much probability."),
        "min_p": (float, "Drop tokens below this share of the likeliest one."),
        "seed": (int | None, "Repeats a sampled run."),
        "repetition_penalty": (float, "Above 1, discourages any token seen so far."),
        "presence_penalty": (float, "Taken off each token that is in the output."),
        "frequency_penalty": (float, "Taken off for each time that it is there."),
    },
    "Speculation": {
        "draft": (str, "auto, lookup, none, or a drafter's hub id or folder."),
        "speculate": (str, SPECULATE),
        "stop_threshold": (float | None, "For a head: the risk at which a draft ends. By default 0.7."),
        "bound": (tuple[int, int] | None, "For a head: the fewest and the most tokens. By default 2 20."),
        "acceptance": (str, "match (the same text as plain decoding) or rejection."),
    },
    "Engine": {
        "quantize": (str | None, "int8 or int4. Without it, the weights stay as stored."),
        "dtype": (str, "auto, bfloat16, float16 or float32."),
        "device": (str, "auto, cpu, cuda, cuda:N or mps."),
        "backend": (str, "auto, cpu (C++), triton (GPU) or reference (eager PyTorch)."),
        "max_context": (int | None, "The most tokens of prompt and output together."),
        "cache_tokens": (int | None, "Tokens in the KV cache. By default, a context or more."),
        "max_batch": (int | None, "The most requests at once. By default 8, or more on a GPU."),
        "prefix_cache": (bool, "Reuse cached prompts, and draft from earlier answers."),
        "cuda_graphs": (bool, "On a GPU, replay each pass as a CUDA graph."),
        "tensor_parallel": (int, "Share the model among N processes of torchrun."),
        "threads": (int | None, "By default, one for each core."),
        "revision": (str | None, "The model's branch, tag or commit on the hub."),
        "adapter": (str | None, "A LoRA adapter to merge: a folder or a hub id."),
    },
}
_DEFAULTS = {field.name: field.default for field in (*fields(EngineArgs), *fields(Settings))}
_DEFAULTS |= {
    "chat_template_kwargs": "{}",
    "stop_threshold": None,
    "bound": None,
    "choice": None,
    "stop": None,
    "max_new_tokens": None,
}


def option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def shared(*names: str, without: Iterable[str] = (), **defaults: Any) -> Callable[[Command], Command]:
    """Gives a command the named flags and panels of flags, which it receives in its `**` parameter.

    A flag's default is the library's, unless a keyword here sets another.
    """
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(name, _DEFAULTS[name]),
            annotation=Annotated[kind, option(panel, help)],
        )
        for panel, members in _PANELS.items()
        for name, (kind, help) in members.items()
        if (panel in names or name in names or name in defaults) and name not in without
    ]

    def decorate(command: Command) -> Command:
        *declared, _ = inspect.signature(command).parameters.values()
        cast(Any, command).__signature__ = inspect.Signature([*declared, *added])
        return command

    return decorate


def open_engine(flags: dict[str, Any]) -> "EngineCore":
    if sys.stderr and sys.stderr.isatty() and launch.rank() == 0:
        terminal.say(f"loading {flags['model']}")
    # The modules' objects live to the end. Searching them for garbage would slow the start and the exit.
    first_import = "torch" not in sys.modules
    if first_import:
        gc.disable()
    from specfast.engine.core import EngineCore

    if first_import:
        gc.freeze()
        gc.enable()
    given = {field.name: flags[field.name] for field in fields(EngineArgs) if field.name in flags}
    if flags["draft"] == "auto" and flags.get("speculate") == "0":
        given["draft"] = None
    return EngineCore(EngineArgs(**given))


def parse_speculate(texts: Sequence[str], flags: dict[str, Any]) -> list[Speculate]:
    for_heads = {name: flags[name] for name in ("stop_threshold", "bound") if flags.get(name) is not None}
    if for_heads and not any(text.startswith(_HEAD) for text in texts):
        raise SettingError("--stop-threshold and --bound go with --speculate head:PATH")

    def parse(text: str) -> Speculate:
        if text.startswith(_HEAD):
            return specfast.AcceptanceHead(text.removeprefix(_HEAD), **for_heads)
        if isinstance(rule := parse_rule(text), str) and rule not in NAMED_RULES:
            raise SettingError(f"--speculate takes {SPECULATE} Not {text!r}.")
        return cast(Speculate, rule)

    return [parse(text) for text in texts]


def request_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a request's settings that the command has flags for."""
    settings = {
        field.name: flags[field.name] for field in fields(Settings) if flags.get(field.name) is not None
    }
    (settings["speculate"],) = parse_speculate([flags["speculate"]], flags)
    try:
        if pairs := [pair.split("=") for pair in settings.pop("logit_bias", None) or ()]:
            settings["logit_bias"] = {int(token): float(bias) for token, bias in pairs}
    except ValueError as error:
        raise SettingError("--logit-bias takes ID=BIAS, such as 504=-2.5") from error
    if "chat_template_kwargs" in flags:
        settings["chat_template_kwargs"] = _json("--chat-template-kwargs", flags["chat_template_kwargs"])
    if (schema := flags.get("json_schema")) is not None:
        inline = schema.lstrip().startswith("{")
        settings["json_schema"] = (
            _json("--json-schema", schema) if inline else _json(schema, read_text(schema))
        )
    if flags.get("choice"):
        settings["choices"] = flags["choice"]
    if flags.get("grammar"):
        settings["grammar"] = read_text(flags["grammar"])
    Settings.of(settings)  # A mistake is reported before the model loads.
    return settings


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{name} is not JSON: {error}") from error
