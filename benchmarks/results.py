"""What throughput.py measures, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from specfast import SpecfastError, Stats
from specfast.bench.turns import Turn
from specfast.errors import one_line

_VERSION = 1
OURS = "specfast"  # This is our name among the peers'.
PROMPT_TOKENS = 512  # Unless the options say otherwise, the prompt whose prefill is compared has this many.


@dataclass(frozen=True)
class Results:
    options: dict[str, Any]  # the flags, and the drafter that they led to
    hardware: str
    versions: dict[str, str]
    turns: list[Turn]
    peers: dict[str, str] = field(default_factory=dict)  # Each peer has a description of what it ran.
    prompt_speeds: dict[str, list[float]] = field(default_factory=dict)  # tokens/s, by engine

    @property
    def compared(self) -> bool:
        return any(turn.peers for turn in self.turns)

    def save(self, path: Path) -> None:
        text = json.dumps({"format_version": _VERSION, **asdict(self)}, default=str)
        path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) != _VERSION:
                raise SpecfastError(f"{path} has the format version {version}: it needs a newer specfast")
            turns = [
                Turn(**{**turn, "stats": {name: Stats(**each) for name, each in turn["stats"].items()}})
                for turn in stored.pop("turns")
            ]
            return cls(**stored, turns=turns)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SpecfastError(f"{path} is not a result of throughput.py ({one_line(error)})") from error
