"""Validates a request to /v1/responses, and turns its items into a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field

from specfast.server.bodies import ConversationBody, Effort, Schema, effort_variables, function_tool
from specfast.server.errors import ApiError
from specfast.server.fields import Items, Object, as_parts
from specfast.text.messages import Message

# Each of these asks for something that the server would have had to keep.
_STORED_STATE = "previous_response_id", "conversation", "prompt", "background"


def stateless(what: str) -> ApiError:
    message = f"{what} needs stored state, and this server keeps none: set store to false, and send all items"
    return ApiError(400, message, code="unsupported_parameter")


class _Part(Object):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    logprobs: Any = None


def _text(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)


class _MessageItem(Object):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[_Part], as_parts]


class _ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Items[_Part] = Field(default_factory=list)
    summary: Items[_Part] = Field(default_factory=list)


class _CallItem(Object):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Any = ""


class _OutputItem(Object):
    type: Literal["function_call_output"]
    call_id: str
    output: Annotated[Items[_Part], as_parts]


class _Reference(Object):
    type: Literal["item_reference"]
    id: str


_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _OutputItem | _Reference, Field(discriminator="type")
]


class _Tool(Object):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class _NamedTool(Object):
    type: Literal["function"]
    name: str


class _Format(Object):
    refuses_unknown = True
    type: Literal["text", "json_object", "json_schema"] = "text"
    value: Schema | None = Field(default=None, alias="schema")


class _TextOptions(Object):
    format: _Format = _Format()


class _ReasoningOptions(Object):
    effort: Effort | None = None
    summary: str | None = None  # It has no effect, since the reply has the reasoning itself.


def _with_type(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return {**item, "type": "message" if "role" in item else "item_reference"}


class ResponsesBody(ConversationBody):
    n: Literal[1] = 1
    input: Annotated[Items[_Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    top_logprobs: Literal[0] = 0
    include: Items[str] = Field(default_factory=list)
    truncation: Literal["disabled", "auto"] = "disabled"  # A prompt that is too long is an error either way.

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in _STORED_STATE:
            if given.pop(key, None):
                raise stateless(key)
        items = given.get("input")
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if isinstance(items, list):
            given["input"] = list(map(_with_type, items))
        return super()._tidy(given)

    def conversation(self) -> list[Message]:
        """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
        chat: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, _Reference):
                # Vercel's AI SDK refers to earlier reasoning by default, and a chat can do without that.
                if not item.id.startswith("rs_"):
                    raise stateless("item_reference")
            elif isinstance(item, _OutputItem):
                chat.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif isinstance(item, _CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                _assistant(chat).setdefault("tool_calls", []).append(
                    {"id": item.call_id, "function": function}
                )
            elif isinstance(item, _ReasoningItem):
                if reasoning := _text(item.content or item.summary):
                    _assistant(chat, field="reasoning_content")["reasoning_content"] = reasoning
            elif item.role == "assistant":
                _assistant(chat, field="content")["content"] = _text(item.content)
            else:
                chat.append({"role": item.role, "content": _text(item.content)})
        return chat

    def _offered_tools(self) -> list[Schema]:
        return [
            function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools
        ]

    def _reasoning_variables(self) -> dict[str, Any]:
        return effort_variables(self.reasoning.effort)

    def _schemas(self) -> list[Schema | None]:
        format = self.text.format
        if (format.type == "json_schema") != (format.value is not None):
            raise ApiError(
                400, "text.format takes a schema if its type is json_schema, and only then", "text"
            )
        return [*super()._schemas(), {"type": "object"} if format.type == "json_object" else format.value]

    def settings(self) -> dict[str, Any]:
        choice = self.tool_choice
        return {
            **super().settings(),
            "tool_choice": choice if isinstance(choice, str) else function_tool(choice.name),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _assistant(chat: list[Message], field: str = "") -> Message:
    """Returns the assistant's message at the chat's end, or a new one if that already has this field."""
    if not chat or chat[-1]["role"] != "assistant" or chat[-1].get(field):
        chat.append({"role": "assistant", "content": ""})
    return chat[-1]
