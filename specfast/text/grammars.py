"""Compiles a request's schema, regex, choices, grammar or tools for llguidance, imported on first use."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from specfast.errors import SettingError, one_line
from specfast.settings import CONSTRAINTS, Settings
from specfast.text.answers import END_THINK, THINK, AnswerFormat, Thinking
from specfast.text.tool_formats import Lark

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase as Tokenizer

MAX_GRAMMAR = 1 << 18  # A grammar has at most this many characters.


def needs_grammar(settings: Settings) -> bool:
    return settings.tool_choice not in ("auto", "none") or any(
        getattr(settings, name) is not None for name in CONSTRAINTS
    )


def grammar_error(matcher: "LLMatcher") -> SettingError:
    return SettingError(f"the grammar cannot be used: {one_line(ValueError(matcher.get_error()))}")


class Grammars:
    def __init__(self, tokenizer: "Tokenizer | None", vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens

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

    def matcher(self, settings: Settings, answer: AnswerFormat) -> "LLMatcher":
        """Returns a matcher at the start of the answer. Other threads run while it compiles."""
        from llguidance import LLMatcher

        tokens, added = self._tokens
        try:
            text = json.dumps(
                {"grammars": _grammars(Lark(added.get), settings, answer)},
                ensure_ascii=False,
                allow_nan=False,
            )
            text.encode()
        except Exception as error:  # The converter of GBNF raises plain Exception.
            raise SettingError(f"the grammar is malformed: {one_line(error)}") from error
        if len(text) > MAX_GRAMMAR:
            raise SettingError(f"the grammar has {len(text)} characters, and may have {MAX_GRAMMAR}")
        matcher = LLMatcher(tokens, text, log_level=0)
        # A tree is walked by taking tokens back, which a few features of the dialect forbid.
        mask = int.from_bytes(matcher.compute_bitmask(), "little") & ~sum(
            1 << each for each in tokens.eos_tokens
        )
        if mask and matcher.consume_token(mask.bit_length() - 1):
            matcher.rollback(1)
        if matcher.is_error():
            raise grammar_error(matcher)
        return matcher


def _grammars(lark: Lark, settings: Settings, answer: AnswerFormat) -> list[dict[str, str]]:
    """Returns the grammar of the whole answer, and after it the user's own, if there is one."""
    from llguidance import LLMatcher, gbnf_to_lark

    options, others, choice = [], [], settings.tool_choice
    if answer.tools:
        named = [choice["function"]["name"]] if isinstance(choice, Mapping) else None
        functions = {name: answer.functions[name] for name in named or answer.functions}
        options.append(answer.tools.grammar(lark, functions, settings.parallel_tool_calls and not named))
    if choice in ("auto", "none"):
        if settings.json_schema is not None:
            options.append(lark.json(settings.json_schema))
        elif settings.choices is not None:
            options += [json.dumps(each, ensure_ascii=False) for each in settings.choices]
        else:
            own = settings.grammar
            if own and re.search(r"(?m)^\s*root\s*::=", own):
                own = gbnf_to_lark.gbnf_to_lark(own)
            if settings.regex is not None:
                own = json.loads(LLMatcher.grammar_from_regex(settings.regex))["grammars"][0]["lark_grammar"]
            options.append("@own")
            others.append({"name": "own", "lark_grammar": str(own)})
    reasoning = rf"/(.|\n)*/ {lark.text(END_THINK)} /\n{{0,2}}/"
    before = {
        Thinking.NEVER: "",
        Thinking.MAYBE: f"({lark.text(THINK)} {reasoning})?",
        Thinking.OPEN: reasoning,
    }
    start = f"start: {before[answer.thinking]} ({' | '.join(options)})"
    return [{"lark_grammar": "\n".join([start, *lark.rules])}, *others]
