"""Compiles a request's grammar with llguidance, imported on first use, and checks the finished answer."""

import json
import threading
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

from specfast.errors import ConstraintError, SettingError, one_line
from specfast.results import Result
from specfast.settings import CONSTRAINTS, Settings
from specfast.text import sandbox
from specfast.text.grammar_spec import GrammarSpec, new_matcher, write_and_try

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase as Tokenizer

_COMPILE_SECONDS = 10
_CHECK_SECONDS = 1  # The other requests of the batch wait for this.
_MOST_COMPILING = 4  # The number of grammars that compile at once, each in a process.


def needs_grammar(settings: Settings) -> bool:
    return settings.tool_choice not in ("auto", "none") or any(
        getattr(settings, name) is not None for name in CONSTRAINTS
    )


def grammar_error(matcher: "LLMatcher") -> SettingError:
    cause = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
    return SettingError(f"the grammar cannot be used: {one_line(ValueError(cause))}")


class Grammars:
    def __init__(self, tokenizer: "Tokenizer | None", vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens
        self._compiling = threading.BoundedSemaphore(_MOST_COMPILING)
        # The prompts of a list and the choices of a request share a grammar, so the latest one is kept.
        self._latest: tuple[tuple[GrammarSpec, bytes], LLMatcher] | None = None

    @cached_property
    def _tokens(self) -> "tuple[LLTokenizer, dict[str, int]]":
        """The tokenizer in llguidance's form, which takes up to a second to make, and the added tokens."""
        from llguidance import hf

        tokenizer: Any = self._tokenizer
        ends = sorted(token for token in self._end_tokens if 0 <= token < self._vocabulary)
        if tokenizer is None or not tokenizer.is_fast or not ends:
            raise SettingError("constrained output needs a model with a tokenizer.json and an end token")
        try:
            return hf.from_tokenizer(
                tokenizer, max(self._vocabulary, len(tokenizer)), ends
            ), tokenizer.get_added_vocab()
        except ValueError as error:
            raise SettingError(f"this model's tokenizer cannot be constrained: {one_line(error)}") from error

    def matcher(self, spec: GrammarSpec, scope: bytes) -> "LLMatcher":
        """Returns a matcher at the start of the answer. Other threads run while it compiles."""
        latest = self._latest
        if latest is None or latest[0] != (spec, scope):
            with self._compiling:
                latest = self._latest = (spec, scope), self._compile(spec)
        return latest[1].deep_copy()

    def _compile(self, spec: GrammarSpec) -> "LLMatcher":
        tokens, added = self._tokens
        try:
            grammar = sandbox.run(_COMPILE_SECONDS, write_and_try, spec, added)
        except sandbox.OverLimit as error:
            raise SettingError(f"the grammar is too complex to compile: {error}") from error
        matcher = new_matcher(tokens, grammar)
        # A tree is walked by taking tokens back, which a few features of the dialect forbid.
        mask = int.from_bytes(matcher.compute_bitmask(), "little") & ~sum(
            1 << each for each in tokens.eos_tokens
        )
        if mask and matcher.consume_token(mask.bit_length() - 1):
            matcher.rollback(1)
        if matcher.is_error():
            raise grammar_error(matcher)
        return matcher


def check_answer(spec: GrammarSpec, result: Result) -> None:
    """Holds a finished answer to its whole schema, of which the grammar may have enforced only a part."""
    from specfast.text.schemas import first_violation

    if result.finish_reason == "length":  # That already tells the caller that it is incomplete.
        return
    schemas = dict(spec.functions)
    checks = [
        (
            f"the call of {call.name}",
            schemas.get(call.name, "{}"),
            json.dumps(call.arguments, ensure_ascii=False),
        )
        for call in result.tool_calls
    ]
    if not checks and spec.must_call:
        raise ConstraintError("the answer has no complete call, though tool_choice asks for one", result)
    if not checks and spec.json_schema is not None:
        checks.append(("the answer", spec.json_schema, result.content))
    try:
        found = sandbox.run(_CHECK_SECONDS, first_violation, checks) if checks else None
    except sandbox.OverLimit as error:
        found = f"the answer cannot be checked against its schema: {error}"
    if found:
        raise ConstraintError(found, result)
