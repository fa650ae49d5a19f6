"""The ways in which models write reasoning and tool calls. Each has a file, and a line in `_BY_SIGNS`."""

import re

from specfast.text.tool_formats.base import ToolFormat
from specfast.text.tool_formats.gemma import GemmaFormat
from specfast.text.tool_formats.generic import GenericFormat
from specfast.text.tool_formats.granite import GraniteFormat
from specfast.text.tool_formats.harmony import HarmonyFormat
from specfast.text.tool_formats.hermes import HermesFormat
from specfast.text.tool_formats.llama import LlamaFormat
from specfast.text.tool_formats.mistral import MistralFormat, NewMistralFormat
from specfast.text.tool_formats.qwen_xml import XmlFormat
from specfast.text.tool_formats.smollm3 import SmolLM3Format

# A chat template has the first format whose signs it all contains.
_BY_SIGNS: list[tuple[tuple[str, ...], ToolFormat]] = [
    (("<|channel|>", "<|message|>", "analysis"), HarmonyFormat()),
    (("<|tool_call>", "<tool_call|>"), GemmaFormat()),
    (("<tool_call>", "<function="), XmlFormat()),
    (("<tool_call>", "xml_tools"), SmolLM3Format()),
    (("<tool_call>", "arguments"), HermesFormat()),
    (("[TOOL_CALLS]", "[ARGS]"), NewMistralFormat()),
    (("[TOOL_CALLS]",), MistralFormat()),
    (("<|tool_call|>", "<|start_of_role|>"), GraniteFormat()),
    (("ipython", '"parameters"'), LlamaFormat()),
]
# gpt-oss and Gemma 4 end an answer with these, the second of each pair after a call. Early generation
# configs lack that one, and so do those of many fine-tunes.
END_SPELLINGS = "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"
_LOOKALIKES = re.compile("<arg_key>|<invoke|<tool_calls>")  # These have Hermes's tags around other formats.
_TOOLS_VARIABLE = re.compile(r"""(?<![\w'".])tools\b""")


def tool_format(template: str) -> ToolFormat:
    """Returns the format that a chat template shows, and the generic one if it shows none that is known."""
    if not _LOOKALIKES.search(template):
        for signs, format in _BY_SIGNS:
            if all(sign in template for sign in signs):
                return format
    return GenericFormat()


def has_unknown_format(template: str, format: ToolFormat) -> bool:
    """Says whether the model was trained to write calls in a way that cannot be read."""
    return isinstance(format, GenericFormat) and bool(_TOOLS_VARIABLE.search(template))
