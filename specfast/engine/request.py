"""All that the engine keeps for one request: its tokens, its pages, and how it drafts."""

import math
from collections.abc import Callable

from specfast.backends.state import INVALID, Row
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import History, Lookup
from specfast.engine.output import NewTokens, OutputProcessor
from specfast.planning.fixed import FixedRule
from specfast.planning.request_plan import RequestPlan
from specfast.results import Chunk, FinishReason, Logprob, Result
from specfast.runtime.block_table import BlockTable
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Verified, not_numbers
from specfast.runtime.tree import root_row
from specfast.settings import Settings
from specfast.text.answers import AnswerFormat
from specfast.text.detokenizer import Detokenizer
from specfast.text.prompts import ChatTokens

Output = Chunk | Exception  # A request gives chunks, up to one with the result or an error that ends it.

_NO_LOOKUP = Lookup([])
_PLAIN = FixedRule(0, _NO_LOOKUP, None, None)


class EngineRequest(RequestState):
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        text: Detokenizer,
        eos: frozenset[int],
        context: int,
        drafter: str,
        answer: AnswerFormat,
    ) -> None:
        super().__init__(prompt, settings, eos)
        self.max_new_tokens = settings.length_limit(context - len(prompt), isinstance(prompt, ChatTokens))
        self._max_length = len(prompt) + self.max_new_tokens
        self.output = OutputProcessor(self, text, answer, drafter)
        # Is called by whichever thread runs a round, so it must not block. Submitting the request sets it.
        self.deliver: Callable[[Output], None] = lambda output: None
        # Raises if a result fails its constraint. It can take long, so the request's reader calls it.
        self.check_result: Callable[[Result], None] | None = None

        # The scheduler's state.
        self.block_table = BlockTable(in_tool_loop=isinstance(prompt, ChatTokens) and prompt.in_tool_loop)
        self.most_computed = 0  # The most tokens that the cache has held. Recomputing those is no cache hit.
        self.last_round = 0  # The last round in which it was scheduled to decode.
        self.runs_alone = False  # Whether it was in a round that failed, and has gained nothing since.
        self.ended = False

        # The state of drafting, which exists between `start` and `end`.
        self.proposer: Proposer | None = None
        self.rule: RequestPlan | FixedRule = _PLAIN
        self.rejection = False  # Whether its drafts are verified by rejection sampling.
        self._lookup = _NO_LOOKUP

    def start(self, speculator: Speculator | None, history: History | None) -> None:
        """Sets up its drafting."""
        speculate = self.settings.speculate
        self.block_table.salt = self.scope.pages
        if speculate == 0:
            return
        # A plain request does not fill the drafter's part of its pages, so the two kinds must not share any.
        if speculator and speculator.extends_target_pages:
            self.block_table.salt += b"aux"
        if speculator:
            self.proposer = speculator.proposer(self, self.block_table)
            # For a guess that was not sampled, rejection sampling is the same as matching the target's draw.
            # A constraint drops drafts by what they are, which that rule does not allow.
            self.rejection = (
                self.settings.acceptance == "rejection" and speculator.samples and not self.constraint
            )
        history = None if self.scope.answers is None else history
        self._lookup = Lookup(
            self.tokens, history, self.prediction, self.constraint, self.scope.answers or b""
        )
        self.rule = (
            RequestPlan(self, self._lookup, self.proposer)
            if speculate == "auto"
            else FixedRule(speculate, self._lookup, self.proposer, speculator)
        )

    def end(self, history: History | None) -> None:
        """Keeps its answer for later lookups, and lets go of the drafter, which its reader may outlive."""
        self.ended = True
        if history and self.has_output and self.scope.answers is not None:
            history.add(self.tokens, len(self.prompt), self.scope.answers)
        self.proposer = None
        self.rule = _PLAIN
        self._lookup = _NO_LOOKUP

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.prompt)

    @property
    def next_position(self) -> int:
        """The first position whose logits it still needs. The tokens before it only need their keys."""
        return len(self.tokens) - 1

    @property
    def num_uncomputed(self) -> int:
        """The tokens that have to be prefilled before it can get its next logits."""
        return max(self.next_position - self.block_table.num_computed, 0)

    @property
    def token_in_flight(self) -> bool:
        """Whether a launched round samples its next token, which the host has not read into `tokens` yet."""
        return self.block_table.num_computed >= len(self.tokens)

    @property
    def last_token_in_flight(self) -> bool:
        """Whether that token reaches its limit, so that it needs no further row."""
        return len(self.tokens) + 1 == self._max_length and self.token_in_flight

    @property
    def root_in_flight(self) -> Row:
        """The row of the token in flight. The device fills the token in."""
        return root_row(0, len(self.tokens), len(self.tokens) + 1, self.req_index)

    @property
    def has_fixed_drafts(self) -> bool:
        return isinstance(self.rule, FixedRule) and self.rule is not _PLAIN

    @property
    def max_draft(self) -> int:
        """The most draft tokens that the next round could use. Prefill drafts none."""
        return self._max_length - len(self.tokens) - 1 if self.has_output else 0

    def finish_reason(self) -> FinishReason | None:
        """Says why its last token ends it, if it does. Stop strings are the output processor's to find."""
        if self.tokens[-1] in self.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self._max_length else None

    def take(self, verified: Verified, draft: Draft | None) -> NewTokens:
        """Appends a round's tokens up to one that ends the request. The text can follow later."""
        if self.constraint:
            self.constraint.check()
        finish_reason = None
        tokens = []
        for token in verified.tokens:
            tokens.append(token)
            if token == INVALID:
                break
            self.tokens.append(token)
            if finish_reason := self.finish_reason():
                break
        if draft and draft.proposer:
            draft.proposer.advance(verified.rankings)
        if draft and isinstance(self.rule, FixedRule):
            self.rule.advance(verified.drafted, len(verified.tokens) - 1)
        looked_up = draft.guess if draft and (draft.match or not self.proposer) else ()
        return NewTokens(tokens, finish_reason, verified, looked_up, self._lookup.source)


class ScoreRequest(EngineRequest):
    """Writes nothing. Its result's `logprobs` are those of the prompt's tokens after the first."""

    @property
    def next_position(self) -> int:
        return len(self.output.logprobs)

    @property
    def num_unscored(self) -> int:
        return len(self.prompt) - 1 - self.next_position

    def take_scores(self, logprobs: list[Logprob]) -> None:
        for logprob in logprobs:
            if math.isnan(logprob.logprob):
                raise not_numbers(self.next_position + 1)
            self.output.logprobs.append(logprob)
