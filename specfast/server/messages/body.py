"""Validates a request to /v1/messages, and turns its blocks into a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field

from specfast.server.bodies import ConversationBody, Effort, Schema, function_tool
from specfast.server.errors import ApiError
from specfast.server.fields import Items, Object, as_parts
from specfast.text.messages import Message


class _Text(Object):
    type: Literal["text"]
    text: str


def _text(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, _Text))


class _Thinking(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    data: str = ""  # Only Anthropic can read this, the redacted kind.


class _ToolUse(Object):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class _ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_Text], as_parts] = Field(default_factory=list)
    is_error: bool = False

    def as_message(self) -> Message:
        content = f"Error: {_text(self.content)}" if self.is_error else _text(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Turn(Object):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Block], as_parts]

    def as_messages(self) -> list[Message]:
        """Each result of a call is a message of its own in a chat, before the user's text."""
        results = [block.as_message() for block in self.content if isinstance(block, _ToolResult)]
        message: Message = {"role": self.role, "content": _text(self.content)}
        if thoughts := [block.thinking for block in self.content if isinstance(block, _Thinking)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [block for block in self.content if isinstance(block, _ToolUse)]:
            message["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls
            ]
        return results if len(results) == len(self.content) > 0 else [*results, message]


class _Tool(Object):
    type: Literal["custom"] = "custom"  # The other types are tools that Anthropic defines or runs.
    name: str
    description: str | None = None
    input_schema: Schema
    strict: bool = False


class _ToolChoice(Object):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_setting(self) -> str | Schema:
        if self.type == "tool":
            return function_tool(self.name)
        return "required" if self.type == "any" else self.type


class _ThinkingOptions(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class _Format(Object):
    refuses_unknown = True
    type: Literal["json_schema"]
    value: Schema = Field(alias="schema")


class _OutputConfig(Object):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(ConversationBody):
    n: Literal[1] = 1
    messages: Annotated[Items[_Turn], Field(min_length=1)]
    system: Annotated[Items[_Text], as_parts] = Field(default_factory=list)
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # This is where the protocol first had it.

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in ("container", "mcp_servers"):
            if given.pop(key, None):
                raise ApiError(
                    400, f"{key} needs stored state or hosted tools, and this server has neither", key
                )
        return super()._tidy(given)

    def conversation(self) -> list[Message]:
        chat: list[Message] = [{"role": "system", "content": _text(self.system)}] if self.system else []
        return chat + [message for turn in self.messages for message in turn.as_messages()]

    def _offered_tools(self) -> list[Schema]:
        if self.tool_choice.type == "none":
            return []
        return [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
        ]

    def _turn_variables(self) -> dict[str, Any]:
        """The answer continues a last text of the assistant's."""
        last = self.messages[-1]
        is_begun = last.role == "assistant" and bool(_text(last.content))
        return {"continue_final_message": True} if is_begun else super()._turn_variables()

    def _reasoning_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables

    def _schemas(self) -> list[Schema | None]:
        formats = filter(None, (self.output_config.format, self.output_format))
        return [*super()._schemas(), *(format.value for format in formats)]

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        settings["tool_choice"] = self.tool_choice.as_setting()
        settings["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        if self.thinking and self.thinking.type == "disabled":
            settings["reasoning_budget"] = 0
        elif self.thinking and self.thinking.budget_tokens is not None:
            settings["reasoning_budget"] = self.thinking.budget_tokens
        return settings
