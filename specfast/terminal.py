"""Writing a model's text where a person may be watching."""

import os
import re
from typing import TextIO

from specfast.results import Chunk, Result

_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def harmless(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found.group()):02x}", text)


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


class Printer:
    """Streams chunks. A pipe often ends at a terminal, so it gets no control characters either."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._colour = out.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._line_open = False

    def show(self, chunk: Chunk) -> None:
        text = "".join(
            f"{_GREEN}{harmless(piece)}{_PLAIN}" if drafted and piece and self._colour else harmless(piece)
            for piece, drafted in zip(chunk.pieces, chunk.from_draft, strict=True)
        )
        self._line_open |= bool(text)
        self._out.write(text)
        self._out.flush()

    def end_line(self) -> None:
        if self._line_open:
            self._out.write("\n")
            self._out.flush()
            self._line_open = False
