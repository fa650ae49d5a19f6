"""The types that the engine returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass
class Stats:
    prompt_tokens: int
    cached_prompt_tokens: int = 0
    drafted: int = 0  # draft tokens that the target checked
    accepted: int = 0  # draft tokens that are in the output
    target_calls: int = 0  # passes of the target, of which prefill counts as one
    time_to_first_token: float = 0.0  # in seconds
    tokens_per_second: float = 0.0  # after the first token
    round_lengths: list[int] = field(default_factory=list)  # tokens gained in each round after the first
    # These three share out the time after the first token. In a batch, each request counts all of it.
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0  # the target's passes
    host_seconds: float = 0.0
    accepted_by: dict[str, int] = field(default_factory=dict)  # tokens by "lookup" and the drafter's name


@dataclass(frozen=True)
class Logprob:
    """The model's own log-probabilities at one position, before any sampling setting."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids, best first


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Result:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # the new tokens, the end token included
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    seed: int  # Pass it again to repeat the run.
    stats: Stats
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None  # what a thinking model wrote before its answer
    content: str = ""  # the text without the reasoning and the calls

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk:
    """Holds the tokens of one round. Text that may yet become a character or a stop string comes later."""

    token_ids: list[int]
    pieces: list[str]  # one for each token
    from_draft: list[bool]
    result: Result | None  # Only the last chunk has one.

    @property
    def text(self) -> str:
        return "".join(self.pieces)
