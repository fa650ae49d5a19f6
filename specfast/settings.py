"""The arguments of an engine and the settings of a request, which are checked once on the way in."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Protocol

from specfast.errors import SettingError

if TYPE_CHECKING:
    import torch

MAX_DRAFT = 63
MAX_BATCH = 256
MAX_LOGPROBS = 20
MAX_HEAD_BLOCKS = 64
RAW_TEXT_TOKENS = 256  # The default length for a prompt that is no chat, since such a text may never end.
# A checkpoint can recommend these settings.
SAMPLING_DEFAULTS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
CONSTRAINTS = "json_schema", "regex", "choices", "grammar"
_LARGE = 1e6  # This bound keeps every adjusted logit finite in float32.


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _refuse(name: str, wanted: str, value: object) -> SettingError:
    return SettingError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not is_integer(value) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise _refuse(name, f"a whole number {bounds}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or value < low or not value <= high:
        raise _refuse(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def choice(name: str, value: object, options: Sequence[object]) -> None:
    if not any(isinstance(value, type(option)) and value == option for option in options):
        raise _refuse(name, "one of " + ", ".join(map(repr, options)), value)


def _several(name: str, values: Any, is_single: Callable[[Any], bool]) -> tuple[Any, ...]:
    """Returns a list's values as a tuple. A single value stands for a list of one."""
    if values is None:
        return ()
    if is_single(values):
        return (values,)
    if isinstance(values, bytes) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise _refuse(name, "a list", values)
    return tuple(values)


def _mapping(name: str, value: Any) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise _refuse(name, "a dict", value)
    return dict(value or {})


@dataclass(frozen=True)
class Tree:
    """A value for `speculate` that drafts the likeliest tree of `nodes` tokens in each round."""

    nodes: int

    def __post_init__(self) -> None:
        integer("a Tree's nodes", self.nodes, 1, MAX_DRAFT)


@dataclass(frozen=True)
class HeadSettings:
    """The arguments of `specfast.AcceptanceHead`, which adds the reading of the head's files."""

    path_or_hub_id: str | os.PathLike[str]
    stop_threshold: float | None = 0.7
    bound: tuple[int, int] = (2, 20)

    def __post_init__(self) -> None:
        if not isinstance(self.path_or_hub_id, str | os.PathLike):
            raise _refuse("an acceptance head", "a hub id or a folder", self.path_or_hub_id)
        if self.stop_threshold is not None:
            number("stop_threshold", self.stop_threshold, 0, 1)
        if not isinstance(self.bound, tuple | list) or len(self.bound) != 2:
            raise _refuse("bound", "a pair, the fewest and the most tokens", self.bound)
        fewest = integer("the lower bound", self.bound[0], 1, MAX_DRAFT)
        object.__setattr__(
            self, "bound", (fewest, integer("the upper bound", self.bound[1], fewest, MAX_DRAFT))
        )


class Drafter(Protocol):
    """Any object with this method can be an engine's `draft`."""

    def propose(self, token_ids: list[int]) -> list[int]:
        """Returns the tokens that may follow a request's prompt and output so far, or an empty list."""


NAMED_RULES = ("auto", "heuristic", "block")
Speculate = int | Literal["auto", "heuristic", "block"] | Tree | HeadSettings


@dataclass
class EngineArgs:
    """The arguments of `Engine`, whose docstring explains them.

    The dtype, the device and the threads are checked when the back end is selected.
    """

    model: str | os.PathLike[str]
    draft: str | os.PathLike[str] | Drafter | None = "auto"
    quantize: Literal["int8", "int4"] | None = None
    dtype: "str | torch.dtype" = "auto"
    device: "str | torch.device" = "auto"
    backend: str = "auto"
    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch: int | None = None
    prefix_cache: bool = True
    cuda_graphs: bool = True
    tensor_parallel: int = 1
    threads: int | None = None
    revision: str | None = None
    adapter: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise _refuse("model", "a hub id or a folder", self.model)
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise _refuse("adapter", "a hub id or a folder", self.adapter)
        proposes = callable(getattr(self.draft, "propose", None)) and not isinstance(self.draft, type)
        if not proposes and not isinstance(self.draft, str | os.PathLike | None):
            raise _refuse("draft", "a hub id or a folder, or an instance with a method propose", self.draft)
        if self.revision is not None and not isinstance(self.revision, str):
            raise SettingError(f"revision must be a branch, tag or commit, not {self.revision!r}")
        choice("quantize", self.quantize, (None, "int8", "int4"))
        choice("backend", self.backend, ("auto", "cpu", "triton", "reference"))
        for name, switch in (("cuda_graphs", self.cuda_graphs), ("prefix_cache", self.prefix_cache)):
            if not isinstance(switch, bool):
                raise SettingError(f"{name} must be True or False, not {switch!r}")
        if self.max_batch is not None:
            self.max_batch = integer("max_batch", self.max_batch, 1, MAX_BATCH)
        if self.max_context is not None:
            self.max_context = integer("max_context", self.max_context, 2)
        if self.cache_tokens is not None:
            self.cache_tokens = integer("cache_tokens", self.cache_tokens, 2, 2**48)
        self.tensor_parallel = integer("tensor_parallel", self.tensor_parallel, 1)


def parse_rule(text: str | int) -> Any:
    """Reads a length or a tree as a flag or a request spells it, and returns any other text as it is."""
    if found := re.fullmatch(r"(tree:)?(-?\d{1,9})", str(text)):
        return Tree(int(found[2])) if found[1] else int(found[2])
    return text


def _function_name(what: str, tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    if not (
        isinstance(function, Mapping)
        and isinstance(name := function.get("name"), str)
        and re.fullmatch(r"[\w.:-]+", name)
        and isinstance(function.get("parameters"), Mapping | None)
    ):
        raise _refuse(
            what, "like {'type': 'function', 'function': {'name': 'a_word', 'parameters': {...}}}", tool
        )
    return name


class Request:
    """A prompt with settings of its own, which override those of the call."""

    def __init__(self, prompt: Any, **settings: Any) -> None:
        self.prompt = prompt
        self.settings = settings


@dataclass
class Settings:
    """The settings of one request, which are the keywords of `Engine.generate`."""

    max_new_tokens: int | Literal["auto"] | None = "auto"
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    speculate: Speculate = "auto"
    acceptance: Literal["match", "rejection"] = "match"
    min_new_tokens: int = 0
    json_schema: Any = None  # A pydantic class is replaced by its schema.
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    prediction: str | None = None
    cache_salt: str | None = None
    reasoning_budget: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        known = [setting.name for setting in fields(cls)]
        for name in given:
            if name not in known:
                raise SettingError(f"there is no setting {name!r}; the settings are {', '.join(known)}")
        return cls(**given)

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_output()
        self._check_speculation()
        self._check_structure()
        self._check_tools()

    def _check_sampling(self) -> None:
        self.temperature = number("temperature", self.temperature, 0, _LARGE)
        self.top_k = integer("top_k", self.top_k, 0)
        self.top_p = number("top_p", self.top_p, 0, 1)
        self.min_p = number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = integer("seed", self.seed, 0, 2**64 - 1)
        self.repetition_penalty = number("repetition_penalty", self.repetition_penalty, 1 / _LARGE, _LARGE)
        self.presence_penalty = number("presence_penalty", self.presence_penalty, -_LARGE, _LARGE)
        self.frequency_penalty = number("frequency_penalty", self.frequency_penalty, -_LARGE, _LARGE)
        self.logit_bias = {
            integer("a token id in logit_bias", token, 0): (
                -math.inf
                if isinstance(bias, Real) and bias == -math.inf
                else number("a logit_bias other than -inf", bias, -1e30, 1e30)
            )
            for token, bias in _mapping("logit_bias", self.logit_bias).items()
        }

    def _check_output(self) -> None:
        most = math.inf
        is_auto = isinstance(self.max_new_tokens, str) and self.max_new_tokens == "auto"
        if self.max_new_tokens is not None and not is_auto:
            most = self.max_new_tokens = integer("max_new_tokens", self.max_new_tokens, 1)
        self.min_new_tokens = integer("min_new_tokens", self.min_new_tokens, 0, most)
        self.stop = _several("stop", self.stop, lambda value: isinstance(value, str))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise _refuse("stop", "strings that are not empty", self.stop)
        tokens = _several("stop_token_ids", self.stop_token_ids, is_integer)
        self.stop_token_ids = tuple(integer("an id in stop_token_ids", token, 0) for token in tokens)
        if self.logprobs is not None:
            self.logprobs = integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.reasoning_budget is not None:
            self.reasoning_budget = integer("reasoning_budget", self.reasoning_budget, 0)
        choice("ignore_eos", self.ignore_eos, (True, False))
        choice("skip_special_tokens", self.skip_special_tokens, (True, False))
        self.chat_template_kwargs = _mapping("chat_template_kwargs", self.chat_template_kwargs)

    def _check_speculation(self) -> None:
        choice("acceptance", self.acceptance, ("match", "rejection"))
        if is_integer(self.speculate):
            self.speculate = integer("speculate", self.speculate, 0, MAX_DRAFT)
        elif not isinstance(self.speculate, Tree | HeadSettings):
            choice(
                "speculate, if not a draft length, a Tree or an AcceptanceHead,", self.speculate, NAMED_RULES
            )
        if self.acceptance == "rejection" and isinstance(self.speculate, Tree):
            raise SettingError("acceptance='rejection' works on chains only: use 'match' with a Tree")

    def _check_structure(self) -> None:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise SettingError(f"{' and '.join(given)} do not go together: give one of them")
        if hasattr(self.json_schema, "model_json_schema"):
            self.json_schema = self.json_schema.model_json_schema()
        if not isinstance(self.json_schema, Mapping | None):
            raise _refuse("json_schema", "a dict or a pydantic class", self.json_schema)
        for name in ("regex", "grammar", "prediction", "cache_salt"):
            if not isinstance(getattr(self, name), str | None):
                raise _refuse(name, "a string", getattr(self, name))
        if self.choices is not None:
            self.choices = _several("choices", self.choices, lambda value: isinstance(value, str))
            if not self.choices or not all(isinstance(each, str) for each in self.choices):
                raise _refuse("choices", "one or more strings", self.choices)

    def _check_tools(self) -> None:
        self.tools = _several("tools", self.tools, lambda value: isinstance(value, Mapping))
        choice("parallel_tool_calls", self.parallel_tool_calls, (True, False))
        if self.tool_choice == "none":
            self.tools = ()
        names = [_function_name("each of tools", tool) for tool in self.tools]
        if len(set(names)) < len(names):
            raise _refuse("the names of tools", "different", names)
        if isinstance(self.tool_choice, Mapping):
            choice(
                "the function in tool_choice",
                _function_name("tool_choice", self.tool_choice),
                names or ["none"],
            )
        else:
            choice("tool_choice, if not a function,", self.tool_choice, ("auto", "none", "required"))
        if self.tool_choice not in ("auto", "none") and not names:
            raise SettingError("tool_choice asks for a call, but there are no tools")

    def length_limit(self, room: int, chat: bool) -> int:
        """Returns the most tokens that an answer may have, if the context has `room` behind the prompt."""
        if isinstance(self.max_new_tokens, int):
            return min(self.max_new_tokens, room)
        if self.max_new_tokens is None or chat:
            return room
        return min(max(RAW_TEXT_TOKENS, self.min_new_tokens), room)

    def check_token_ids(self, vocabulary: int) -> None:
        for token in (*self.logit_bias, *self.stop_token_ids):
            integer("a token id in logit_bias or stop_token_ids", token, 0, vocabulary - 1)
        if sum(bias == -math.inf for bias in self.logit_bias.values()) == vocabulary:
            raise SettingError("logit_bias forbids every token: leave at least one")
