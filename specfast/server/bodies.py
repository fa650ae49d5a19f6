"""Validates request bodies, and turns them into the engine's prompts and settings."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specfast.server.errors import ApiError
from specfast.settings import MAX_LOGPROBS

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH = 16, 16, 256
MAX_ENTRIES = 1024  # No object, and no stop_token_ids, may have more entries.

# These features of OpenAI's are not supported. Each has the values that do not ask for it.
_LACKING: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "prediction": (),
    "reasoning_effort": (),
    "refusal": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
}
# These cannot change an answer.
_LABELS = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# A template's variables must not become arguments of apply_chat_template, such as another template.
_NO_VARIABLES = {
    *("chat_template", "tools", "documents", "messages", "conversation", "self", "tokenize", "padding"),
    *("truncation", "max_length", "tokenizer_kwargs"),
}

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Only the first bad item gets an error.
Limit = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in (("the body", given), *given.items()):
            if isinstance(value, dict) and len(value) > MAX_ENTRIES:
                raise ApiError(400, f"{key} has more than {MAX_ENTRIES} entries")
        given = {key: value for key, value in given.items() if value is not None and key not in _LABELS}
        for key in given.keys() & _LACKING.keys():
            if given.pop(key) not in _LACKING[key]:
                raise ApiError(400, f"{key} is not supported by this server", key, "unsupported_parameter")
        return given


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Object):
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
    # OpenAI does not have the following.
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_ENTRIES)] = []
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _one_stop(cls, given: Any) -> Any:
        single = isinstance(given, dict) and isinstance(given.get("stop"), str)
        return {**given, "stop": [given["stop"]]} if single else given

    @abstractmethod
    def prompts(self) -> list[Any]:
        """Returns the prompts in the form that the engine takes."""

    def settings(self, context: int) -> dict[str, Any]:
        """Returns the engine's settings, except for the seed."""
        same = "temperature", "stop", "presence_penalty", "frequency_penalty", "top_k", "min_p"
        same_too = "repetition_penalty", "stop_token_ids", "ignore_eos"
        return {
            **{name: getattr(self, name) for name in (*same, *same_too)},
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or context,
            "top_p": max(self.top_p, 1e-30),  # In this API, 0 keeps the likeliest token.
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[dict[str, Any]]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        parts = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        for part in parts:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ApiError(400, f"only text parts are supported, not {part.get('type')!r}", "messages")
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part["text"] for part in parts), **named}


class ChatBody(Body):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    def prompts(self) -> list[Any]:
        return [[message.plain() for message in self.messages]]

    def settings(self, context: int) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        for name in self.chat_template_kwargs:
            if name in _NO_VARIABLES or name.startswith("return_"):
                raise ApiError(400, f"{name} is no variable of a chat template", "chat_template_kwargs")
        logprobs = self.top_logprobs if self.logprobs else None
        return {
            **super().settings(context),
            "logprobs": logprobs,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class TextBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Limit | None = 16
    logprobs: Alternatives | None = None

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"the prompts times n must be at most {MAX_CHOICES}", "prompt")
        return prompts

    def settings(self, context: int) -> dict[str, Any]:
        return {**super().settings(context), "logprobs": self.logprobs}


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], data: bytes) -> Kind:
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from error
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        raise ApiError(400, f"{place}: {first['msg']}", next(map(str, first["loc"]), None)) from error
