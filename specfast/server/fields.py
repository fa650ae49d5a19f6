"""Parses a request's JSON, and deals with the fields that the server does not use."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specfast.server.errors import ApiError
from specfast.utils.logging import log

MAX_ENTRIES = 1024  # No object, and no stop_token_ids, may have more entries.

# These features of OpenAI's and vLLM's would change the answer, and are not supported, or not on every route.
# Each has the values that do not ask for it.
_LACKING: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "reasoning_budget": (-1,),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "functions", "logits_processors"), ([],)),
    "tools": ([],),
    **dict.fromkeys(("audio", "chat_template", "prompt_embeds", "prompt_logprobs", "reasoning_effort"), ()),
    **dict.fromkeys(("refusal", "structural_tag", "truncate_prompt_tokens", "web_search_options"), ()),
    "whitespace_pattern": (),
    "images": ([],),
    **dict.fromkeys(("partial", "prefix"), (False,)),  # These ask that a message be continued.
}
# These are known, and cannot change an answer.
_HARMLESS = {
    *("annotations", "cache_prompt", "description", "include_obfuscation", "index", "metadata", "name"),
    *("parallel_tool_calls", "parsed", "parsed_arguments", "prompt_cache_retention", "reasoning_content"),
    *("safety_identifier", "service_tier", "store", "strict", "user"),
    *("cache_control", "caller", "citations", "display", "eager_input_streaming", "encrypted_content", "id"),
    *("max_tool_calls", "phase", "prompt_cache_options", "signature", "status"),
}
_MOST_REPORTED = 256  # After this many unknown fields, the log names no more.
_reported: set[str] = set()

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Only the first bad item gets an error.
# Annotates a list of parts, for which a string may stand.
as_parts = BeforeValidator(
    lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given
)


def _report_unknown(key: str) -> None:
    name = ascii(key[:60])
    if name not in _reported and len(_reported) < _MOST_REPORTED:
        _reported.add(name)
        log.warning("ignoring the unknown field %s in requests", name)


class Object(BaseModel):
    model_config = ConfigDict(strict=True)
    refuses_unknown: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in (("the body", given), *given.items()):
            if isinstance(value, dict) and len(value) > MAX_ENTRIES and key not in _HARMLESS:
                raise ApiError(400, f"{key} has more than {MAX_ENTRIES} entries")
        given = cls._tidy({key: value for key, value in given.items() if value is not None})
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key in sorted(given.keys() - known - _HARMLESS):
            if key in _LACKING:
                if given[key] not in _LACKING[key]:
                    raise unsupported(key)
            elif (meant := snake_case(key)) in known:
                raise ApiError(400, f"{key} is spelled {meant}", key)
            elif cls.refuses_unknown:
                raise unsupported(key[:60])
            else:
                _report_unknown(key)
        return given

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Brings a field's other spellings into the usual one, and drops what other fields make idle."""
        return given


def snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()


def unsupported(key: str) -> ApiError:
    return ApiError(400, f"{key} is not supported by this server", key, "unsupported_parameter")


Kind = TypeVar("Kind", bound=Object)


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
