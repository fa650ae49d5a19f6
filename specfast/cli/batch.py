"""Answers a file of prompts into a JSONL file, for `specfast batch`."""

import hashlib
import json
import os
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from specfast.cli.terminal import say
from specfast.errors import ConstraintError, PromptError, SettingError, SpecfastError
from specfast.results import Result
from specfast.settings import Settings
from specfast.text.prompt_files import Conversation
from specfast.utils.progress import with_progress

if TYPE_CHECKING:
    from collections.abc import Generator

    from specfast.engine.core import EngineCore
    from specfast.engine.request import EngineRequest

FORMAT_VERSION = 2
_START = b'{"format_version": '  # Every line starts so.


class Batch:
    """Knows which answers the file has. A conversation's turn is only begun once the one before is there."""

    def __init__(
        self,
        conversations: list[Conversation],
        system: str | None,
        settings: dict[str, Any],
        model: dict[str, Any],
        out: Path,
    ) -> None:
        self._conversations = [conversation.with_system(system) for conversation in conversations]
        self._settings = settings
        self._out = Path(os.path.expanduser(out))
        # Only settings that differ from their defaults count, so that a later release finds the same keys.
        given = vars(Settings.of({**settings, "speculate": "auto"}))
        usual = vars(Settings())
        self._changed_settings = {name: value for name, value in given.items() if value != usual[name]}
        self._model = model
        self.total = sum(len(conversation.turns) for conversation in conversations)
        with self._open() as file:
            self._read(file)

    def _read(self, file: BinaryIO) -> int:
        """Notes the file's answers, and returns the length of its whole lines."""
        self._answers: list[list[str]] = [[] for _ in self._conversations]
        self.left = self.total
        self.cut_off = 0  # The number of answers that a limit has ended.
        self.invalid = 0  # The number that have failed their constraint.
        file.seek(0)
        return sum(self._take(line, number) for number, line in enumerate(file, start=1))

    def _open(self) -> BinaryIO:
        if self._out.exists() and not self._out.is_file():
            raise SettingError(f"cannot write {self._out}: it is no ordinary file")
        try:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            return self._out.open("a+b")
        except OSError as error:
            raise SettingError(f"cannot write {self._out}: {error.strerror}") from error

    @cached_property
    def _job(self) -> dict[str, Any]:
        from specfast.loader.fingerprint import fingerprint
        from specfast.models.opening import open_model

        flags = dict(self._model)
        files = open_model(flags.pop("model"), flags.pop("revision"), flags.pop("adapter"))
        return {"model": fingerprint(files), **flags, **self._changed_settings}

    def _job_of_format_1(self) -> dict[str, Any]:
        """That format knows a model by its name, and leaves out a limit of 256 tokens, its default."""
        job = self._model | self._changed_settings
        if job.get("max_new_tokens") == 256:
            del job["max_new_tokens"]
        return job

    def _key(self, index: int, turn: int, version: int = FORMAT_VERSION) -> str:
        """Returns a hash of all that an answer depends on, but for the earlier answers."""
        conversation = self._conversations[index]
        job = self._job if version == FORMAT_VERSION else self._job_of_format_1()
        text = json.dumps([job, conversation.history, conversation.turns[: turn + 1]], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _take(self, line: bytes, number: int) -> int:
        """Notes a line's answer, and returns its length. A last line that was cut short has none."""
        place = f"{self._out}, line {number}"
        if not line.strip():
            return len(line)
        try:
            entry = json.loads(line)
            if (version := entry["format_version"]) not in (1, FORMAT_VERSION):
                raise SettingError(f"{place} has format {version!r}, and this release reads 1 and 2")
            index, turn, key, _ = (entry[name] for name in ("index", "turn", "key", "text"))
            known = index in range(len(self._answers)) and turn == len(self._answers[index])
        except SettingError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            if not line.endswith(b"\n") and line[: len(_START)] == _START[: len(line)]:
                return 0
            raise SettingError(f"{place} is not an answer of `specfast batch`: give another --out") from error
        if (
            not known
            or turn == len(self._conversations[index].turns)
            or key != self._key(index, turn, version)
        ):
            raise SettingError(
                f"{place} answers another prompt, or by another model or settings: give another --out"
            )
        self._count(entry)
        return len(line)

    def run(self, engine: "EngineCore", tokenizer: Any) -> None:
        """A prompt that fails is reported, and the others are still answered."""
        if self.left < self.total:
            say(f"{self._out} has {self.total - self.left} of {self.total} answers: going on")
        settings = engine.check_settings(self._settings)
        engine.factory.make([0], settings)  # A bad grammar would fail for every prompt.
        with self._open() as file:
            self._lock(file)
            file.truncate(whole := self._read(file))  # Another run may have added to it since.
            file.seek(max(whole - 1, 0))
            file.write(b"" if file.read(1) in b"\n" else b"\n")
            with closing(self._outcomes(engine, tokenizer, settings)) as outcomes:
                for index, outcome in with_progress(outcomes, self.left):
                    if isinstance(outcome, Exception):
                        say(f"error: {self._conversations[index].place}: {outcome}")
                    if isinstance(outcome, ConstraintError):
                        self._write(file, index, outcome.result, str(outcome))
                    elif isinstance(outcome, Result):
                        self._write(file, index, outcome)

    def report(self) -> None:
        if self.cut_off:
            say(
                f"{self.cut_off} of {self.total} answers were cut off by the token limit or the context:"
                ' their finish_reason is "length"'
            )
        if self.left:
            raise PromptError(f"{self.left} of {self.total} answers are missing from {self._out}: see above")
        if self.invalid:
            raise SpecfastError(
                f"{self.invalid} of {self.total} answers fail the constraint: their lines have an error"
            )
        say(f"{self._out} has all {self.total} answers")

    def _lock(self, file: BinaryIO) -> None:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except ModuleNotFoundError as error:
            raise SpecfastError("this system cannot lock the output file: on Windows, use WSL") from error
        except BlockingIOError as error:
            raise SettingError(f"another run is writing {self._out}: wait for it to end") from error

    def _outcomes(
        self, engine: "EngineCore", tokenizer: Any, settings: Settings
    ) -> "Generator[tuple[int, Result | Exception], None, None]":
        def make(index: int) -> "EngineRequest":
            prompt = self._conversations[index].prompt(self._answers[index], tokenizer)
            return engine.factory.make(engine.factory.encode(prompt, settings), settings)

        for turn in range(max(len(conversation.turns) for conversation in self._conversations)):
            due = [
                index
                for index, conversation in enumerate(self._conversations)
                if len(self._answers[index]) == turn < len(conversation.turns)
            ]
            with closing(engine.loop.as_completed(partial(make, index) for index in due)) as outcomes:
                yield from ((due[number], outcome) for number, outcome in outcomes)

    def _write(self, file: BinaryIO, index: int, result: Result, error: str | None = None) -> None:
        turn = len(self._answers[index])
        entry = {
            "format_version": FORMAT_VERSION,
            "index": index,
            "turn": turn,
            "prompt": self._conversations[index].turns[turn],
            **{
                name: getattr(result, name)
                for name in ("text", "content", "reasoning", "finish_reason", "seed")
            },
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": len(result.token_ids),
            "error": error,
            "metadata": self._conversations[index].metadata,
            "key": self._key(index, turn),
        }
        file.write(json.dumps(entry).encode() + b"\n")
        file.flush()
        self._count(entry)

    def _count(self, entry: dict[str, Any]) -> None:
        self._answers[entry["index"]].append(entry["text"])
        self.left -= 1
        if entry.get("finish_reason") == "length":
            self.cut_off += 1
        if entry.get("error"):
            self.invalid += 1
