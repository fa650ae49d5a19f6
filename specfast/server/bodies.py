"""Validates request bodies, and turns them into the engine's prompts and settings."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specfast.server.errors import ApiError
from specfast.settings import MAX_LOGPROBS
from specfast.utils.logging import log

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH = 16, 16, 256
MAX_ENTRIES = 1024  # No object, and no stop_token_ids, may have more entries.

# These features of OpenAI's and vLLM's would change the answer, and are not supported. Each has the values
# that do not ask for it.
_LACKING: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "functions", "logits_processors"), ([],)),
    **dict.fromkeys(("tool_calls", "tools"), ([],)),
    **dict.fromkeys(("audio", "chat_template", "prompt_embeds", "prompt_logprobs", "reasoning_effort"), ()),
    **dict.fromkeys(("refusal", "structured_outputs", "truncate_prompt_tokens", "web_search_options"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
}
# These are known, and cannot change an answer.
_HARMLESS = {
    *("annotations", "metadata", "parallel_tool_calls", "parsed", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"),
}
_MOST_REPORTED = 256  # After this many unknown fields, the log names no more.
_reported: set[str] = set()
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


def _report_unknown(key: str) -> None:
    name = ascii(key[:60])
    if name not in _reported and len(_reported) < _MOST_REPORTED:
        _reported.add(name)
        log.warning("ignoring the unknown field %s in requests", name)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in (("the body", given), *given.items()):
            if isinstance(value, dict) and len(value) > MAX_ENTRIES and key not in _HARMLESS:
                raise ApiError(400, f"{key} has more than {MAX_ENTRIES} entries")
        given = cls._tidy({key: value for key, value in given.items() if value is not None})
        for key in sorted(given.keys() - cls.model_fields.keys() - _HARMLESS):
            if key not in _LACKING:
                _report_unknown(key)
            elif given[key] not in _LACKING[key]:
                raise _unsupported(key)
        return given

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Brings a field's other spellings into the usual one, and drops what other fields make idle."""
        return given


def _unsupported(key: str) -> ApiError:
    return ApiError(400, f"{key} is not supported by this server", key, "unsupported_parameter")


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # It is taken, and has no effect.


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

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        if isinstance(stops := given.get("stop"), str | list):
            given["stop"] = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]
        if given.get("top_k") == -1:
            del given["top_k"]
        if given.get("logprobs") is False:
            del given["logprobs"]
        for choice, offered in (("tool_choice", "tools"), ("function_call", "functions")):
            if given.get(choice) == "none":
                given.pop(offered, None)
        # A chat's template has the special tokens, and a text gets them from the tokenizer.
        for key, usual in (
            ("best_of", given.get("n", 1)),
            ("add_special_tokens", "prompt" in cls.model_fields),
        ):
            if given.pop(key, usual) != usual:
                raise _unsupported(key)
        return given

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
    content: str | Items[Any] = ""
    name: str | None = None


class ChatBody(Body):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    def prompts(self) -> list[Any]:
        return [[message.model_dump(exclude_none=True) for message in self.messages]]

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
