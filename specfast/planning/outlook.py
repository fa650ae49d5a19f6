"""What the planner knows: of the engine over all its requests, and of one request."""

import time
from collections import defaultdict, deque
from collections.abc import Callable

from specfast.drafters.base import Draft, Ranker, Ranking
from specfast.drafters.lookup import Repeats
from specfast.planning.calibration import Calibration, Repeat
from specfast.planning.costs import Costs
from specfast.planning.guesses import Guesses, Node
from specfast.settings import MAX_DRAFT

FLOOR = 0.01  # the least chance worth a thought


class Experience:
    def __init__(
        self,
        cheap_rows: int,
        draft_share: float,
        depth: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`depth` is how many tokens ahead one pass of the drafter guesses."""
        self.clock, self.costs, self.calibration = clock, Costs(cheap_rows, draft_share), Calibration()
        self.speed_ups: dict[int, float] = defaultdict(lambda: 1.0)  # the going ones, by the batch's size
        self.probes = 0.0  # time put aside for them
        # For some recent passes over a node, the chances of the nodes that they added below it.
        self.yields: deque[list[float]] = deque(maxlen=16)
        for best, second in ((0.9, 0.05), (0.6, 0.2)):  # a first guess
            self.yields.append([best**level * chance for level in range(depth) for chance in (best, second)])

    def record_yield(self, rankings: list[Ranking]) -> None:
        added, reach = [], 1.0
        for ranking in rankings:
            chances = [reach * chance for chance in self.calibration.chances(ranking).values()]
            added += [chance for chance in chances if chance > FLOOR]
            reach = chances[0]
        self.yields.append(added)

    def worth(self, chance: float, row_price: float) -> float:
        """The tokens that a pass over a node of this chance is likely to gain, net of their rows."""
        chance *= 0.5**self.calibration.drought  # the yields would take too long to show it
        least = row_price / chance if chance else 1
        paying = [each for added in self.yields for each in added if each > least]
        return (chance * sum(paying) - row_price * len(paying)) / len(self.yields)


class Outlook:
    """The rule of a request under "auto". The planner makes its drafts, together with the others'."""

    def __init__(self, experience: Experience, tokens: list[int], drafter: Ranker | None) -> None:
        self._known, self._tokens, self.drafter = experience, tokens, drafter
        self._repeats = Repeats()
        self.guesses, self.room = Guesses(experience.calibration, 0), 0
        self.saved = 0.0  # of this request's time, in plain rounds, and not yet reinvested
        self.share, self.spent = 1.0, 0.0  # its part of this round, and the whole round's time
        self.probing = False
        experience.costs.unsettle()

    def most_rows(self, room: int) -> int:
        """That it must be given. The rest come out of what is spare."""
        return 1

    def open(self, room: int) -> None:
        """`room` is the most draft tokens that the request could still use."""
        repeats, depth = self._repeats, min(room, MAX_DRAFT)
        repeats.follow(self._tokens)
        self.guesses, self.room = (
            Guesses(self._known.calibration, depth, repeats.sequel(depth), repeats.match),
            room,
        )

    def worth(self, node: Node, row_price: float) -> float:
        return self._known.worth(node.chance, row_price) * self.guesses.unexplained(node.path)

    def advance(self, draft: Draft, accepted: int) -> None:
        """After the verification. The text has grown by its tokens."""
        repeats = self._repeats
        gained = tuple(self._tokens[len(repeats.tokens) :])
        for depth, token in enumerate(gained):
            repeat = Repeat(repeats.sequel(1)[0], repeats.match) if repeats.match else None
            self._known.calibration.learn(token, self.guesses.ranking(gained[:depth]), repeat)
            repeats.add(token)
        self.saved += self.share * (len(gained) - self.spent)
        if self.drafter:
            self.drafter.advance(accepted)
