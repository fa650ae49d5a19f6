"""The format of SmolLM3. It writes Hermes's calls, and needs a prompt of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.tool_formats.base import Disguise
from specfast.text.tool_formats.hermes import HermesFormat


@dataclass(frozen=True)
class SmolLM3Format(HermesFormat):
    # If it reasons behind a result, it mostly repeats the call, writes the user's turn or gives no answer.
    # This is the empty reasoning that its template writes when thinking is off.
    reasoning_behind_result: str = "<think>\n\n</think>\n"

    def tool_variables(self, tools: Sequence[Mapping[str, Any]], disguise: Disguise) -> dict[str, Any]:
        """Its first template knew the tools only by a name of its own."""
        return {"tools": list(tools), "xml_tools": list(tools)}
