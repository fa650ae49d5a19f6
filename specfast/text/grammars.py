"""Compiles a request's grammar with llguidance, imported on first use, and checks the finished answer."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from specfast.errors import ConstraintError, SettingError, one_line
from specfast.results import Result
from specfast.text import sandbox
from specfast.text.answers import Thinking
from specfast.text.grammar_spec import GrammarSpec, grammar_error, new_matcher, write_and_try
from specfast.text.quoting import control_tokens
from specfast.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILE_SECONDS = 10
_CHECK_SECONDS = 5
_HTML_TAG = re.compile(r"</?[a-z][a-z0-9]*>")


class Grammars:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        # The prompts of a list and the choices of a request share a grammar, so the latest one is kept.
        self._latest: tuple[tuple[GrammarSpec, bytes], LLMatcher] | None = None

    @cached_property
    def _tokens(self) -> "tuple[LLTokenizer, dict[str, int]]":
        """The tokenizer in llguidance's form, which takes up to a second to make, and the added tokens."""
        from llguidance import LLTokenizer

        tokenizer = self._tokenizer
        ends = sorted(token for token in self._end_tokens if 0 <= token < self._vocabulary)
        if tokenizer is None or not ends:
            raise SettingError("constrained output needs a model with a tokenizer and an end token")
        size = max(self._vocabulary, len(tokenizer))
        # To llguidance, no added token in angle brackets is text. Gemma's HTML tags, like <table>, are.
        control = control_tokens(tokenizer, str(tokenizer.chat_template))
        tags = {
            spelling
            for spelling in tokenizer.added_tokens.keys() - control.keys()
            if _HTML_TAG.fullmatch(spelling) and tokenizer.backend.model.token_to_id(spelling) is not None
        }
        added = {
            spelling: token for spelling, token in tokenizer.added_tokens.items() if spelling not in tags
        }
        definition = tokenizer.backend.to_str()
        if tags:
            fields = json.loads(definition)
            fields["added_tokens"] = [entry for entry in fields["added_tokens"] if entry["content"] in added]
            definition = json.dumps(fields)
        try:
            return LLTokenizer(definition, size, ends), added
        except ValueError as error:
            raise SettingError(f"this model's tokenizer cannot be constrained: {one_line(error)}") from error

    def matcher(self, spec: GrammarSpec, scope: bytes) -> "LLMatcher":
        """Returns a matcher at the start of the answer. Other threads run while it compiles."""
        latest = self._latest
        if latest is None or latest[0] != (spec, scope):
            latest = self._latest = (spec, scope), self._compile(spec)
        return latest[1].deep_copy()

    def _compile(self, spec: GrammarSpec) -> "LLMatcher":
        tokens, added = self._tokens
        try:
            grammar = sandbox.run(_COMPILE_SECONDS, write_and_try, spec, tokens.vocab_size, added)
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

    def check_answer(self, spec: GrammarSpec, stops: Sequence[str], result: Result) -> None:
        """Raises a ConstraintError unless a finished answer meets its whole constraint."""
        schemas = dict(spec.functions)
        for call in result.tool_calls:  # A client may run these even if the answer is cut off behind them.
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            _validate(f"the call of {call.name}", schemas.get(call.name, "{}"), arguments, result)
        # The reason "length" already tells the caller that the answer is incomplete.
        if result.tool_calls or result.finish_reason == "length":
            return
        if spec.must_call:
            raise ConstraintError("the answer has no complete call, though tool_choice asks for one", result)
        if spec.json_schema is not None:
            _validate("the answer", spec.json_schema, result.content, result)
        elif spec.constrains_text and result.token_ids[-1] not in self._end_tokens:
            # The grammar may include the stop string, which the content leaves out.
            texts = [result.content + stop for stop in ("", *stops)]
            if not self._accepts_any(replace(spec, thinking=Thinking.NEVER, functions=()), texts):
                raise ConstraintError(
                    "a stop string or token has cut the answer short of its constraint", result
                )

    def _accepts_any(self, spec: GrammarSpec, texts: list[str]) -> bool:
        tokenizer, _ = self._tokens
        start = self._compile(spec)
        for text in texts:
            matcher = start.deep_copy()
            if matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting():
                return True
        return False


def _validate(what: str, schema: str, answer: str, result: Result) -> None:
    """Holds JSON to its whole schema, of which the grammar may have enforced only a part."""
    from specfast.text.validation import violation

    try:
        found = sandbox.run(_CHECK_SECONDS, violation, schema, answer)
    except sandbox.OverLimit as error:
        raise ConstraintError(f"{what} cannot be checked against its schema: {error}", result) from error
    if found:
        raise ConstraintError(f"{what} does not fit its schema: {found}", result)
