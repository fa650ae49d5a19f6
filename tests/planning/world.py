"""A made-up text, drafter and machine for the planner, on a clock that only they advance."""

import math
import random

from specfast.drafters.base import Draft
from specfast.planning.planner import Experience, Planner


def cpu(rows):
    """In plain rounds."""
    return max(1 + 0.08 * (rows - 1), rows / 4.2)


def slow_cpu(rows):
    return 0.5 + rows / 2


def gpu(rows):
    return 1 + 0.004 * (rows - 1)


def fresh(rng, count):
    """Tokens that repeat only by chance."""
    return [rng.randrange(10, 5000) for _ in range(count)]


class World:
    """It is also the drafter. `skill` is the chance, by position, that the text follows its confidence."""

    usual_rows = 2

    def __init__(self, machine=cpu, share=0.08, skill=lambda position: 0.97, claimed_share=None, seed=0):
        self.machine, self.share, self.skill, self.rng = machine, share, skill, random.Random(seed)
        self.now, self.experience = 0.0, Experience(4, claimed_share or share, 1, lambda: self.now)
        self.sizes, self.passes = [], []  # of the drafts; and the position of each pass of the drafter

    def spend(self, rounds):
        """The machine's speed swings by half, and now and then a pass is held up."""
        pace = 0.05 * math.exp(0.2 * math.sin(self.now / 3))
        self.now += pace * rounds * self.rng.lognormvariate(0, 0.05) * (4 if self.rng.random() < 0.01 else 1)
        self.spent += rounds

    def generate(self, prompt, answer, limit=None, rule=None):
        """Returns the speed-up of the whole request."""
        self.text, self.tokens, self.cached, self.spent = prompt + answer, list(prompt), 0, 0.0
        planner = rule or Planner(self.experience, self.tokens, self)
        end, rows = len(prompt) + (limit or len(answer)), len(prompt)
        while len(self.tokens) < len(self.text):
            start = len(self.tokens)
            draft, node, accepted = planner.draft(end - start - 1 if start > len(prompt) else 0), 0, 0
            nodes = {
                pair: index for index, pair in enumerate(zip(draft.parents, draft.tokens, strict=True), 1)
            }
            for token in self.text[start:]:
                self.tokens.append(token)
                if not (node := nodes.get((node, token))):
                    break
                accepted += 1
            rows += len(draft.parents)
            self.spend(self.machine(rows))
            planner.advance(draft, accepted, rows)
            self.sizes.append(len(draft.parents))
            rows = 1
        return (self.machine(len(prompt)) + len(answer) - 1) / self.spent

    def behind(self):
        return len(self.tokens) - self.cached

    def begin(self, depth, rows=math.inf):
        self.cached = max(self.cached, len(self.tokens) - rows)
        return depth

    def rank(self, paths):
        self.last_rows = len(paths) if paths[0] else self.behind()
        self.cached = len(self.tokens)
        self.spend(self.share * self.machine(self.last_rows))
        self.passes.append(len(self.tokens))
        return [[self.ranking(len(self.tokens) + len(path))] for path in paths]

    def ranking(self, position):
        rng = random.Random(position * 7919 + self.text[position % len(self.text)])
        gap = rng.choice([0.3, 0.5, 1, 1.5, 3, 6])
        leads, tokens = [-gap * rank for rank in range(8)], list(range(8))
        if position < len(self.text) and rng.random() < self.skill(position):
            tokens[rng.choices(range(8), list(map(math.exp, leads)))[0]] = self.text[position]
        return dict(zip(tokens, leads, strict=True))

    def advance(self, accepted):
        if self.passes and self.cached == len(self.tokens) - accepted - 1:
            self.cached += max(accepted - 1, 0)


class Chain:
    """A fixed length, to compare with."""

    def __init__(self, world, length):
        self.world, self.length = world, length

    def draft(self, room):
        path = ()
        while len(path) < min(self.length, room):
            path += (next(iter(self.world.rank([path])[0][0])),)
        return Draft.chain(list(path))

    def advance(self, draft, accepted, rows):
        self.world.advance(accepted)
