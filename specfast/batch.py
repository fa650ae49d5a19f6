"""Continuous batching: which sequences run, and one round for all of them. For one thread at a time."""

from collections import deque

from specfast.cache import pages_for
from specfast.drafters.base import Draft, finish, together
from specfast.errors import SpecfastError
from specfast.loading import Drafting
from specfast.notices import log
from specfast.planning.fixed import FixedRule
from specfast.planning.outlook import Experience, Outlook
from specfast.planning.planner import Planner
from specfast.request import Request
from specfast.runner import Feed
from specfast.sequence import Deliver, Sequence
from specfast.target import Gains, Target

_CHUNK = 8  # prompt rows beside running streams, in multiples of the rows that are cheap


class Batch:
    def __init__(self, target: Target, model: Drafting | None) -> None:
        self.target, self.model = target, model
        backend, step = target.decoder.backend, target.decoder.step
        share = (model or target).decoder.weights.bytes_per_pass / target.decoder.weights.bytes_per_pass
        self._experience = Experience(backend.cheap_rows, share, model.depth if model else 1)
        self._lanes, self._rows, self._outputs = len(step.drafts), len(step.rows), len(step.chosen)
        self._chunk = min(_CHUNK * backend.cheap_rows, self._rows)
        # Every running sequence arrived before every waiting one.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        # These were in a round that failed, and run alone until they gain a token.
        self._suspects: list[Sequence] = []
        self._turns = 0

    def add(self, request: Request, deliver: Deliver) -> None:
        self.waiting.append(Sequence(request, deliver, self.target, self.model, self._experience))

    def drop(self, request: Request) -> None:
        for queue in (self.running, self.waiting, self._suspects):
            for sequence in [each for each in queue if each.request is request]:
                sequence.release()
                queue.remove(sequence)

    def fail_all(self, error: Exception) -> None:
        for sequence in (*self.running, *self.waiting):
            self._fail(sequence, error)

    def score(self, tokens: list[int]) -> list[float]:
        self._make_room(pages_for(len(tokens)))
        return self.target.score(tokens)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.drop(sequence.request)
        sequence.deliver(error)

    def _make_room(self, pages: int) -> int:
        """Sets the latest arrivals back until so many pages are unclaimed. Returns how many are."""
        while (spare := self.target.pool.size - sum(each.claim for each in self.running)) < pages:
            self.running[-1].release()
            self.waiting.appendleft(self.running.pop())
        return spare

    def _admit(self) -> None:
        spare, running, waiting = self._make_room(0), self.running, self.waiting
        # With a page for each to grow by, or it would soon be set back.
        while waiting and len(running) < self._lanes and waiting[0].claim + len(running) <= spare:
            taken = {each.request.lane for each in running}
            waiting[0].request.lane = min(set(range(self._lanes)) - taken)
            spare -= waiting[0].claim
            running.append(waiting.popleft())

    def round(self) -> None:
        """Draft, verify, keep what was accepted. Plain decoding is a round with an empty draft."""
        self._admit()
        members = [each for each in self._suspects if each in self.running][:1] or list(self.running)
        try:
            self._round(members)
        except BaseException as error:
            self._make_room(self.target.pool.size)  # no cache is to be trusted
            group = self.target.decoder.group
            if not isinstance(error, Exception) or (group and group.mid_pass):  # its ranks are out of step
                raise
            if len(members) == 1:
                self._fail(members[0], error)
            else:
                log.warning("a round failed with %s: trying its requests one by one", type(error).__name__)
                self._suspects = members

    def _round(self, members: list[Sequence]) -> None:
        chosen, reading, prompt_rows = self._choose(self._with_drafters_ready(members))
        fixed = {each: each.rule for each in chosen if isinstance(each.rule, FixedRule)}
        free = {each: each.rule for each in chosen if isinstance(each.rule, Outlook)}
        others = prompt_rows + sum(rule.most_rows(each.request.room) for each, rule in fixed.items())
        spare = max(self._outputs - others - len(free), 0)
        planner = Planner(
            self._experience, {rule: each.request.room for each, rule in free.items()}, others, spare
        )
        for each in chosen:
            self.target.prepare_sampler(each.request, each.rejection)

        by_rule = together([rule.draft(each.request.room) for each, rule in fixed.items()])
        ruled, planned = finish(together([by_rule, planner.drafts()]), self.model.run if self.model else None)
        drafts = dict(zip((*fixed, *free), (*ruled, *planned), strict=True))
        runner = next(filter(None, (each.verifier for each in members)), self.target.runner)
        with planner.verifying(lambda: 0 if prompt_rows else runner.last_rows):
            gains = self.target.verify(
                runner, [(s.request, s.holding, d) for s, d in drafts.items()], reading
            )
        for (each, draft), own in zip(drafts.items(), gains, strict=True):
            self._extend(each, draft, own)

    def _with_drafters_ready(self, members: list[Sequence]) -> list[Sequence]:
        """The others sit this round out, and the first of them has its draft model read a chunk."""
        chunks = {each: feed for each in members if (feed := each.drafters_chunk(self._rows))}
        if self.model and chunks:
            self.model.run([next(iter(chunks.values()))])
        return [each for each in members if each not in chunks]

    def _choose(self, members: list[Sequence]) -> tuple[list[Sequence], list[Feed], int]:
        """Those that get tokens in this round, the parts of prompts to read, and all rows of prompts."""
        self._turns += 1
        chosen, outputs, reading = [], self._outputs, []
        # Drafts of a fixed size may not all fit. Whoever has waited longest goes first.
        for each in sorted((each for each in members if not each.behind()), key=lambda each: each.last_turn):
            if (rows := each.rule.most_rows(each.request.room)) <= outputs:
                chosen.append(each)
                each.last_turn, outputs = self._turns, outputs - rows
        left = budget = self._chunk if chosen else self._rows
        for each in members:
            if left and (rows := min(each.behind(), left)):
                request, left = each.request, left - rows
                # A prompt's pass gives the first token. One that was set back drafts in its next round.
                if left and outputs and not request.started:
                    chosen.append(each)
                    outputs, left = outputs - 1, left - 1
                else:
                    reading.append(
                        Feed(each.holding, request.tokens, [], request.lane, each.holding.length + rows)
                    )
        return chosen, reading, budget - left

    def _extend(self, sequence: Sequence, draft: Draft, gains: Gains) -> None:
        request = sequence.request
        try:
            chunk = request.extend(gains, drafted=len(draft.parents))
            sequence.rule.advance(draft, sum(chunk.from_draft))
            self.target.pool.publish(sequence.holding, request.tokens)
            if chunk.result:
                self.drop(request)
            self._suspects = [each for each in self._suspects if each is not sequence]
            sequence.deliver(chunk)
        except Exception as error:
            self._fail(sequence, error)
        except BaseException:
            self._fail(sequence, SpecfastError("the request was interrupted"))
            raise
