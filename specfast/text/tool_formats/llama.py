"""The format of Llama 3.1 to 3.3: the answer is a JSON object, or several with semicolons between them."""

from dataclasses import dataclass

from specfast.text.calls import Calls
from specfast.text.cursor import Reading
from specfast.text.lark import Lark
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import Schemas, ToolFormat

START = "<|python_tag|>"


@dataclass(frozen=True)
class LlamaFormat(ToolFormat):
    starts: tuple[str, ...] = (START,)
    first_starts: tuple[str, ...] = ("{",)
    markers: tuple[str, ...] = (START,)

    def read(self, calls: Calls) -> Reading[None]:
        opened = yield from calls.cursor.take(START)
        yield from json_calls.read_calls(calls, (START,), tagged=bool(opened), key="parameters")

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        call = json_calls.call_rule(lark, schemas, key="parameters")
        return f'{call} ("; " {call})*' if several else call

    def required_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        return f"{lark.text(START)}? {self.behind_start(lark, schemas, several)}"

    def optional_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        no_call = lark.text_without(r'\{"name": "')
        return f"{self.required_grammar(lark, schemas, several)} | {no_call}"
