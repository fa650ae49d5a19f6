"""Writes a request's schema, regex, choices, grammar or tools as one grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from specfast.errors import SettingError, one_line
from specfast.settings import CONSTRAINTS, Settings
from specfast.text.answers import AnswerFormat, Thinking
from specfast.text.lark import ANY_TEXT, Lark
from specfast.text.tool_formats.base import Schemas, ToolFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR = 1 << 21  # A request's constraint and tools have at most this many characters together.


def _holds_all_calls(settings: Settings) -> bool:
    """Says whether every call has to fit its schema, and not only that of a strict function."""
    must_call = settings.tool_choice not in ("auto", "none")
    return must_call or any(getattr(settings, name) is not None for name in CONSTRAINTS)


def needs_grammar(settings: Settings) -> bool:
    return _holds_all_calls(settings) or any(
        tool["function"].get("strict") is True for tool in settings.tools
    )


@dataclass(frozen=True)
class GrammarSpec:
    """Has all that a grammar depends on. Schemas are held as JSON, so that it can be hashed."""

    thinking: Thinking
    format: ToolFormat
    functions: tuple[tuple[str, str], ...]  # Each function that may be called has its name and its schema.
    several_calls: bool
    must_call: bool
    json_schema: str | None
    regex: str | None
    choices: tuple[str, ...] | None
    grammar: str | None

    @property
    def constrains_text(self) -> bool:
        return any(each is not None for each in (self.json_schema, self.regex, self.choices, self.grammar))

    @property
    def only_strict_calls(self) -> bool:
        """Whether the model is free but for the arguments of its strict functions."""
        return not self.must_call and not self.constrains_text

    @classmethod
    def of(cls, settings: Settings, answer: AnswerFormat) -> "GrammarSpec":
        choice = settings.tool_choice
        names = [choice["function"]["name"]] if isinstance(choice, Mapping) else list(answer.functions)
        holds_all = _holds_all_calls(settings)
        try:
            functions = {
                function.name: _as_json(
                    function.schema if holds_all or function.strict else {"type": "object"}
                )
                for function in map(answer.functions.__getitem__, names)
            }
            schema = None if settings.json_schema is None else _as_json(dict(settings.json_schema))
            texts = *functions.values(), schema, settings.regex, settings.grammar, *(settings.choices or ())
            whole = " ".join(filter(None, texts))
            whole.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise SettingError(f"the grammar is malformed: {one_line(error)}") from error
        if len(whole) > MAX_GRAMMAR:
            raise SettingError(f"the grammar has {len(whole)} characters, and may have {MAX_GRAMMAR}")
        return cls(
            thinking=answer.thinking,
            format=answer.format,
            functions=tuple(functions.items()),
            several_calls=settings.parallel_tool_calls and not isinstance(choice, Mapping),
            must_call=choice not in ("auto", "none"),
            json_schema=schema,
            regex=settings.regex,
            choices=settings.choices,
            grammar=settings.grammar,
        )


def _as_json(schema: object) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False)


def grammar_error(matcher: "LLMatcher") -> SettingError:
    cause = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
    return SettingError(f"the grammar cannot be used: {one_line(ValueError(cause))}")


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # These limits are ten times llguidance's own, which refuse a list of a few thousand alternatives.
    limits = LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=2_000_000,
        verbose_errors=False,  # They would quote the answer.
    )
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


class _ByteTokenizer:
    """Stands in for a model's tokenizer, which takes long to build. It has its added tokens and the bytes."""

    bos_token_id = None

    def __init__(self, vocabulary: int, added_tokens: Mapping[str, int]) -> None:
        self.tokens = [b""] * vocabulary + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for spelling, token in added_tokens.items():
            self.tokens[token] = spelling.encode()
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*added_tokens.values(), self.eos_token_id]
        self._first_byte = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def write_and_try(spec: GrammarSpec, vocabulary: int, added_tokens: Mapping[str, int]) -> str:
    """Returns the grammar's text, and compiles it on trial. This runs in the sandbox."""
    from llguidance import LLTokenizer, TokenizerWrapper

    try:
        grammar = json.dumps({"grammars": _grammars(Lark(added_tokens.get), spec)}, ensure_ascii=False)
    except (SettingError, MemoryError):
        raise
    except Exception as error:  # The converter of GBNF raises plain Exception.
        raise SettingError(f"the grammar is malformed: {one_line(error)}") from error
    matcher = new_matcher(LLTokenizer(TokenizerWrapper(_ByteTokenizer(vocabulary, added_tokens))), grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise grammar_error(matcher)
    return grammar


def _grammars(lark: Lark, spec: GrammarSpec) -> list[dict[str, str]]:
    """Returns the grammar of the whole answer, and after it the user's own, if there is one."""
    from specfast.text.schemas import for_grammar

    options = []
    others = []
    schemas = {name: for_grammar(schema) for name, schema in spec.functions}
    if schemas:
        write = spec.format.optional_grammar if spec.only_strict_calls else spec.format.required_grammar
        options.append(write(lark, schemas, spec.several_calls))
    header = "" if spec.thinking == Thinking.NEVER else spec.format.before_text(lark)
    if spec.json_schema is not None and not spec.must_call:
        options.append(f"{header} {lark.json(for_grammar(spec.json_schema))}")
    elif spec.constrains_text and not spec.must_call:
        options.append(f"{header} @own")
        others.append({"name": "own", "lark_grammar": _users_grammar(spec)})
    start = f"start: {_with_reasoning(lark, spec, schemas, lark.rule(' | '.join(options)))}"
    return [{"lark_grammar": "\n".join([start, *lark.rules])}, *others]


def _with_reasoning(lark: Lark, spec: GrammarSpec, schemas: Schemas, answer: str) -> str:
    """Returns the grammar of the answer behind its reasoning, which may also hold calls or end with them."""
    if spec.thinking == Thinking.NEVER:
        return answer
    format = spec.format
    rest = f"{lark.text_through(format.reasoning.end)} {format.behind_reasoning(lark)} {answer}"
    if spec.only_strict_calls:  # A model may end without closing its reasoning, and runs on if it cannot.
        rest = f"{rest} | {ANY_TEXT}"
    if schemas and format.starts and lark.is_token(format.starts[0]):  # Free text has no such token.
        calls = format.behind_start(lark, schemas, spec.several_calls)
        draft = lark.rule(f"{lark.text_through(format.starts[0])} {calls}")
        rest = f"{draft}* ({rest} | {draft})"
    if spec.thinking == Thinking.OPEN:
        return rest
    return f"{lark.text(*format.pieces(format.reasoning.start))} ({rest}) | {answer}"


def _users_grammar(spec: GrammarSpec) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    if spec.choices is not None:  # As one terminal, any number of them is one item for the parser.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_as_json, spec.choices))
    if spec.regex is not None:
        return str(json.loads(LLMatcher.grammar_from_regex(spec.regex))["grammars"][0]["lark_grammar"])
    grammar = str(spec.grammar)
    return gbnf_to_lark.gbnf_to_lark(grammar) if re.search(r"(?m)^[ \t]*root\s*::=", grammar) else grammar
