"""The format for a template that knows no tools. It is Hermes's, which a system prompt explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from specfast.text.messages import RESULT_ROLES, Message, as_text
from specfast.text.tool_formats.base import Disguise, Trust
from specfast.text.tool_formats.hermes import END, START, HermesFormat

# It does not mention the tag of results, since small models then put their calls in that.
_INSTRUCTIONS = """You can call these functions:

{functions}

To call one, answer with its name and its arguments in exactly this form:
{start}
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
{end}
Once you have its result, or if you need no function, answer in plain text."""


def _results_as_user(chat: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for are_results, messages in groupby(chat, lambda message: message["role"] in RESULT_ROLES):
        if are_results:
            results = [f"<tool_response>\n{as_text(each['content'])}\n</tool_response>" for each in messages]
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += messages
    return rewritten


@dataclass(frozen=True)
class GenericFormat(HermesFormat):
    def tool_variables(self, tools: Sequence[Mapping[str, Any]], disguise: Disguise) -> dict[str, Any]:
        return {}

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        if not tools:
            return chat
        functions = "\n".join(as_text(tool["function"]) for tool in tools)
        instructions = _INSTRUCTIONS.format(functions=functions, start=trust(START), end=trust(END))
        first, *rest = _results_as_user(self.with_calls_in_content(chat, trust))
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
        return [{"role": "system", "content": instructions}, first, *rest]
