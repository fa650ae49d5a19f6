"""Validates request bodies, and turns them into the engine's prompts and settings."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field, Json

from specfast.server.errors import ApiError
from specfast.server.fields import MAX_ENTRIES, Items, Object, unsupported
from specfast.server.spellings import respell
from specfast.settings import MAX_LOGPROBS, SAMPLING_DEFAULTS, parse_rule

MAX_CHOICES = 16
MAX_STOPS = 16
MAX_STOP_LENGTH = 256

# A template's variables must not become arguments of apply_chat_template, such as another template.
_NO_VARIABLES = {
    *("chat_template", "tools", "documents", "messages", "conversation", "self", "tokenize", "padding"),
    *("truncation", "max_length", "tokenizer_kwargs"),
}
_ANY_OBJECT = {"type": "object"}

Limit = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Schema = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def function_tool(
    name: str, description: str | None = None, parameters: Schema | None = None, strict: bool = False
) -> Schema:
    """Returns a tool in the form of chat completions, which the engine and the templates take."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def effort_variables(effort: Effort | None) -> dict[str, Any]:
    """Some templates know the effort, and others only whether to reason."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


class _StreamOptions(Object):
    include_usage: bool = False


class _Constraint(Object):
    refuses_unknown = True  # An unknown key here is most likely a constraint in the wrong place.


class _NamedSchema(_Constraint):
    value: Schema = Field(default=_ANY_OBJECT, alias="schema")


class _ResponseFormat(_Constraint):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    value: Schema | None = Field(default=None, alias="schema")  # llama.cpp has the schema here.

    def as_schema(self) -> Schema | None:
        named = self.json_schema.value if self.json_schema else None
        given = [schema for schema in (self.value, named) if schema is not None]
        if len(given) > (0 if self.type == "text" else 1):
            raise ApiError(400, "the response_format has a schema too many for its type", "response_format")
        if not given and self.type == "json_schema":
            raise ApiError(400, "a response_format of this type needs a json_schema", "response_format")
        return next(iter(given), _ANY_OBJECT if self.type == "json_object" else None)


class _StructuredOutputs(_Constraint):
    json_schema: Schema | Json[Schema] | None = Field(default=None, alias="json")
    json_object: bool = False
    # These are vLLM's switches, with the values that describe what we do.
    disable_any_whitespace: bool = True
    disable_fallback: bool = True
    disable_additional_properties: Literal[False] = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class _TextPart(Object):
    type: Literal["text"]
    text: str


class _Prediction(Object):
    type: Literal["content"] = "content"
    content: str | Items[_TextPart]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Body(Object):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    prediction: _Prediction | None = None
    prompt_cache_key: str | None = None
    # OpenAI does not have the following.
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_ENTRIES)] = []
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0
    skip_special_tokens: bool = True
    speculate: int | str | None = None
    cache_salt: str | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        respell(given, cls.model_fields)
        if isinstance(stops := given.get("stop"), str | list):
            given["stop"] = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]
        if given.get("top_k") == -1:
            given["top_k"] = 0
        if given.get("logprobs") is False:
            del given["logprobs"]
        for choice, offered in (("tool_choice", "tools"), ("function_call", "functions")):
            if given.get(choice) == "none":
                given.pop(offered, None)
        if given.pop("best_of", 1) not in (1, given.get("n", 1)):
            raise unsupported("best_of")
        # A chat's template has the special tokens, and a text gets them from the tokenizer.
        if given.pop("add_special_tokens", usual := "prompt" in cls.model_fields) != usual:
            raise unsupported("add_special_tokens")
        return given

    @property
    def generates(self) -> bool:
        return True

    @abstractmethod
    def prompts(self) -> list[Any]:
        """Returns the prompts in the form that the engine takes."""

    def settings(self) -> dict[str, Any]:
        """Returns the engine's settings, without the seed and the sampling that the client has left out."""
        sampling = self.model_dump(include=set(SAMPLING_DEFAULTS), exclude_unset=True)
        if sampling.get("top_p") == 0:  # In this API, 0 keeps the likeliest token.
            sampling["top_p"] = 1e-30
        return {
            **sampling,
            **self.model_dump(include={"stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"}),
            **self._constraint(),
            **({} if self.speculate is None else {"speculate": parse_rule(self.speculate)}),
            "prediction": self.prediction and self.prediction.text(),
            "min_new_tokens": self.min_tokens,
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or None,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }

    def _schemas(self) -> list[Schema | None]:
        """Returns what each of the places for a JSON schema has."""
        given = self.structured_outputs
        return [
            self.response_format.as_schema(),
            given.json_schema,
            _ANY_OBJECT if given.json_object else None,
        ]

    def _constraint(self) -> dict[str, Any]:
        given = self.structured_outputs
        if len(named := [schema for schema in self._schemas() if schema is not None]) > 1:
            raise ApiError(400, "the request has two JSON formats: give one of them", "response_format")
        return {
            "json_schema": next(iter(named), None),
            "regex": given.regex,
            "choices": given.choice,
            "grammar": given.grammar,
        }


class _Function(Object):
    name: str
    arguments: Any = ""


class _Call(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Any] = ""
    name: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None  # Some templates show it within a loop of calls.

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        for alias in ("reasoning", "thinking"):
            if isinstance(reasoning := given.pop(alias, None), str):
                given.setdefault("reasoning_content", reasoning)
        return {key: value for key, value in given.items() if (key, value) != ("tool_calls", [])}


class ChatPrompt(Object):
    """Has all that makes a chat's prompt, in any protocol."""

    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @abstractmethod
    def conversation(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _offered_tools(self) -> list[Schema]: ...

    @abstractmethod
    def _reasoning_variables(self) -> dict[str, Any]:
        """Returns the template's variables for the protocol's own options of reasoning."""

    def _turn_variables(self) -> dict[str, Any]:
        return self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)

    def template_settings(self) -> dict[str, Any]:
        for name in self.chat_template_kwargs:
            if name in _NO_VARIABLES or name.startswith("return_"):
                raise ApiError(400, f"{name} is no variable of a chat template", "chat_template_kwargs")
        variables = self._reasoning_variables() | self.chat_template_kwargs | self._turn_variables()
        return {"chat_template_kwargs": variables, "tools": self._offered_tools()}


class ConversationBody(Body, ChatPrompt):
    """Asks for the next turn of a chat, in any protocol."""

    reasoning_budget: Annotated[int, Field(ge=0)] | None = None

    def prompts(self) -> list[Any]:
        return [self.conversation()]

    def settings(self) -> dict[str, Any]:
        budget = self.model_dump(include={"reasoning_budget"}, exclude_none=True)
        return {**super().settings(), **self.template_settings(), **budget}


class _OpenAiChat(ChatPrompt):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    tools: Items[Schema] = []
    reasoning_effort: Effort | None = None

    def conversation(self) -> list[dict[str, Any]]:
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def _offered_tools(self) -> list[Schema]:
        return self.tools

    def _reasoning_variables(self) -> dict[str, Any]:
        return effort_variables(self.reasoning_effort)


class ChatBody(ConversationBody, _OpenAiChat):
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: str | Schema = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return {
            **super().settings(),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class TextBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    @property
    def generates(self) -> bool:
        return bool(self.max_completion_tokens or self.max_tokens)

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    def settings(self) -> dict[str, Any]:
        if self.echo and self.suffix:
            raise ApiError(400, "echo and suffix do not go together", "suffix")
        return {**super().settings(), "logprobs": self.logprobs}


class TokenizeBody(_OpenAiChat):
    model: str | None = None
    prompt: str | None = None
    messages: Items[_Message] = []
    add_special_tokens: bool = True  # It only concerns a prompt, since a chat's template has its own.


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Items[Annotated[int, Field(ge=0)]]
