"""Writes a command's text, statistics and errors to the terminal."""

import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import typer

from specfast.distributed import launch
from specfast.errors import SpecfastError
from specfast.results import Chunk, Result

if TYPE_CHECKING:
    from specfast.text.prompts import PromptEncoder
    from specfast.text.readable import ReadableAnswer

_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These are all but tab and newline.


def escape_controls(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found.group()):02x}", text)


def say(message: object) -> None:
    print("specfast:", escape_controls(" ".join(str(message).splitlines())), file=sys.stderr)


def run(app: typer.Typer, name: str | None = None) -> None:
    """Runs a command, and prints each error or warning as one line. Typer ends quietly on Ctrl-C."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app(prog_name=name)
    except (SpecfastError, OSError) as error:
        if launch.rank():  # Rank 0 most likely reports the same error, and torchrun then ends this process.
            time.sleep(5)
        say(f"error: {error}")
        sys.exit(1)


def summary(result: Result, sampled: bool) -> str:
    stats = result.stats
    facts = [
        f"{len(result.token_ids)} tokens" + (" (limit reached)" if result.finish_reason == "length" else ""),
        f"{stats.tokens_per_second:.1f} tokens/s",
        f"first token in {stats.time_to_first_token:.2f} s",
        f"{stats.accepted}/{stats.drafted} drafted tokens accepted",
    ]
    if stats.cached_prompt_tokens:
        facts.append(f"{stats.cached_prompt_tokens}/{stats.prompt_tokens} prompt tokens cached")
    return ", ".join([*facts, f"seed {result.seed}"] if sampled else facts)


def readable_answer(encoder: "PromptEncoder", settings: Mapping[str, Any]) -> "ReadableAnswer | None":
    """Returns what takes the headers out of a chat's answer, if it has channels and they are not wanted."""
    from specfast.text.readable import ReadableAnswer

    format = encoder.format(encoder.template(settings.get("chat_template_kwargs") or {}, tools=False))
    return ReadableAnswer(format) if format.headers and settings.get("skip_special_tokens", True) else None


class Printer:
    """Streams chunks. A pipe often ends at a terminal, so it gets no control characters either."""

    def __init__(self, out: TextIO, readable: "ReadableAnswer | None" = None) -> None:
        self._out = out
        self._readable = readable
        self._colour = out.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._line_open = False
        self._shown = 0  # characters

    def show_rest(self, text: str) -> None:
        """Shows what the chunks so far lack of the whole text."""
        self.show(Chunk([], [text[self._shown :]], [False], None))

    def show(self, chunk: Chunk) -> None:
        self._shown += len(chunk.text)
        pieces = map(self._readable.add, chunk.pieces) if self._readable else chunk.pieces
        self._write(pieces, chunk.from_draft)

    def _write(self, pieces: Iterable[str], from_draft: Iterable[bool]) -> None:
        text = "".join(
            f"{_GREEN}{escape_controls(piece)}{_PLAIN}"
            if drafted and piece and self._colour
            else escape_controls(piece)
            for piece, drafted in zip(pieces, from_draft, strict=True)
        )
        self._line_open |= bool(text)
        self._out.write(text)
        self._out.flush()

    def end_line(self) -> None:
        if self._readable:
            self._write([self._readable.finish()], [False])
        if self._line_open:
            self._out.write("\n")
            self._out.flush()
            self._line_open = False
