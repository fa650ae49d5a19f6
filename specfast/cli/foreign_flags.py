"""Answers a flag of vLLM or llama.cpp with the name of ours."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperGroup

from specfast.cli.terminal import say
from specfast.utils.foreign_names import advice, our_name

_USAGE_ERROR = 2  # The exit status for arguments that cannot be parsed.


def _flag(name: str) -> str:
    return "--choice" if name == "choices" else "--" + name.replace("_", "-")


def _unknown_flags(arguments: list[str], known: Mapping[str, int]) -> Iterator[str]:
    """`known` has the number of values that each flag takes. A value may itself look like a flag."""
    values_left = 0
    for argument in arguments:
        flag, equals, _ = argument.partition("=")
        if values_left:
            values_left -= 1
        elif argument == "--":
            return
        elif flag in known:
            values_left = 0 if equals else known[flag]
        elif flag.startswith("-"):
            yield flag


def _remedy(flag: str, known: Collection[str]) -> str | None:
    name = flag[2:].replace("-", "_") if flag.startswith("--") else flag
    if text := advice(name, _flag):
        return text
    ours = _flag(our_name(name) or name)
    if ours in known:
        return f"specfast calls it {ours}"
    return f"specfast calls it {ours}, but this command does not take it" if our_name(name) else None


class Commands(TyperGroup):
    """Looks for foreign flags ahead of the parser, which would read -ngl as the three flags -n, -g and -l."""

    def resolve_command(self, context: Any, arguments: list[str]) -> Any:
        name, command, rest = super().resolve_command(context, arguments)
        options: list[Any] = command.params if command else []
        known = {
            flag: 0 if option.is_flag else option.nargs
            for option in options
            if option.param_type_name == "option"
            for flag in (*option.opts, *option.secondary_opts)
        }
        remedies = {flag: remedy for flag in _unknown_flags(rest, known) if (remedy := _remedy(flag, known))}
        for flag, remedy in remedies.items():
            say(f"error: there is no flag {flag}: {remedy}")
        if remedies:
            raise typer.Exit(_USAGE_ERROR)
        return name, command, rest
