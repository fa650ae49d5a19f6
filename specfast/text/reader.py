"""The one reader of users' text, from a file or a pipe."""

import codecs
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from specfast.errors import PromptError

STDIN = "-"


def display_name(place: str | os.PathLike[str]) -> str:
    return "stdin" if os.fspath(place) == STDIN else os.fspath(place)


def _decoded(source: BinaryIO, name: str) -> Iterator[str]:
    buffered = source if hasattr(source, "peek") else io.BufferedReader(cast(io.RawIOBase, source))
    wide = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes that cannot be decoded become surrogates, so that the error can name their line.
    encoding, errors = ("utf-16", "surrogatepass") if wide else ("utf-8-sig", "surrogateescape")
    text = io.TextIOWrapper(buffered, encoding, errors)
    number = 0
    try:
        for number, line in enumerate(text, start=1):
            if found := re.search("[\0\ud800-\udfff]", line):
                fault = "it holds a NUL, so it is not text" if found[0] == "\0" else "not valid Unicode"
                raise PromptError(f"{name}, line {number}: {fault}; save it as UTF-8")
            yield line
    except UnicodeDecodeError as error:
        raise PromptError(f"{name}, line {number + 1}: not valid Unicode; save it as UTF-8") from error
    finally:
        text.detach()  # Otherwise it would close stdin.


def read_lines(place: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the lines of a file, or of stdin for "-", as soon as each is there.

    The text is UTF-8, or UTF-16 with a byte-order mark. Every line ending becomes \\n.
    """
    name = display_name(place)
    try:
        if os.fspath(place) != STDIN:
            with open(os.path.expanduser(place), "rb") as file:
                yield from _decoded(file, name)
        elif sys.stdin:
            yield from _decoded(sys.stdin.buffer, name)
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from error


def read_text(place: str | os.PathLike[str]) -> str:
    return "".join(read_lines(place))


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.closed and sys.stdin.readable() and not sys.stdin.isatty()


def stdin_is_ready(seconds: float) -> bool:
    """Waits at most so long for stdin to have text, or to end."""
    return sys.stdin.seekable() or bool(select.select([sys.stdin], [], [], max(seconds, 0))[0])


def is_in_pipeline() -> bool:
    """Says whether a shell has made stdin for this command. A pipe that the parent holds may stay idle."""
    pipe = os.fstat(sys.stdin.fileno())
    try:
        parents = [path.stat() for path in Path(f"/proc/{os.getppid()}/fd").iterdir()]
    except OSError:
        return False
    return stat.S_ISFIFO(pipe.st_mode) and not any(os.path.samestat(pipe, other) for other in parents)
