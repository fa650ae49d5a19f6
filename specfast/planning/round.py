"""The records that pass between the planner's steps. docs/planner.md defines the symbols."""

from dataclasses import dataclass
from typing import NamedTuple

from specfast.drafters.drafting import Draft
from specfast.planning.costs import PassCosts
from specfast.planning.request_plan import RequestPlan


class NgramValue(NamedTuple):
    """What an n-gram draft after a match of some length is worth, if all requests draft alike."""

    expected: list[float]  # G(n): the tokens expected of its first n nodes, from n = 0 on.
    pays: bool  # Whether some of its nodes gain more than their rows cost.
    threshold: float  # The probability that one more node needs, to pay for a row or to take another's.
    miss_probability: float  # The probability that its first token is wrong. Only then can a drafter help.


@dataclass(slots=True)
class Forecast:
    """What the planner expects of a round before it has chosen any drafts."""

    size: int  # B: the number of requests to plan for.
    plain_rows: int  # The rows of the target's pass if none of them drafts, with prefills and fixed drafts.
    spare_rows: int  # The most draft tokens that the pass has room for.
    costs: PassCosts  # In plain rounds of this batch.
    rate: float  # R: the tokens that one request gains in the time of a plain round.
    ngrams: dict[int, NgramValue]  # By the length of the match.

    @property
    def batch_rate(self) -> float:
        """B R: the tokens that the whole batch gives up for each plain round of time that it spends."""
        return self.rate * self.size


@dataclass(slots=True)
class Plan:
    """What the planner has decided for a round. Its requests are the last in the round's outcome."""

    requests: list[RequestPlan]
    drafts: list[Draft | None]
    wants_timing: bool  # Learning from timings takes host time, so only some rounds are timed.
    costs: PassCosts | None = None  # None if the round was left to plain decoding without any planning.
    first_pass_rows: int = 0  # The rows of the drafter's first pass, apart from catching up.
