"""A made-up text, drafter and machine for the planner, on a clock that only they advance."""

import math
import random
from functools import partial

from specfast.drafters.base import Draft, finish, together
from specfast.planning.outlook import Experience, Outlook
from specfast.planning.planner import Planner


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
    """`skill` is the chance, by position, that the text follows the drafter's confidence."""

    def __init__(self, machine=cpu, share=0.08, skill=lambda position: 0.97, claimed_share=None, seed=0):
        self.machine, self.share, self.skill, self.rng = machine, share, skill, random.Random(seed)
        self.now, self.experience = 0.0, Experience(4, claimed_share or share, 1, lambda: self.now)
        self.sizes, self.passes = [], []  # of the drafts; and the position of each pass of the drafter

    def spend(self, rounds):
        """The machine's speed swings by half, and now and then a pass is held up."""
        pace = 0.05 * math.exp(0.2 * math.sin(self.now / 3))
        self.now += pace * rounds * self.rng.lognormvariate(0, 0.05) * (4 if self.rng.random() < 0.01 else 1)
        self.spent += rounds

    def generate(self, prompt, answer, limit=None, chain=None):
        """Returns the speed-up of the whole request."""
        return self.together([(prompt, answer)], limit, chain)

    def together(self, texts, limit=None, chain=None):
        """Requests of equal lengths, until the first ends. `chain` is a fixed length, to compare with."""
        drafters, self.spent = [Drafter(self, *text) for text in texts], 0.0
        outlooks = [Outlook(self.experience, drafter.tokens, drafter) for drafter in drafters]
        prompt, answer = map(len, texts[0])
        reading = (prompt - 1) * len(texts)
        while all(len(drafter.tokens) < len(drafter.text) for drafter in drafters):
            rooms = [0 if reading else prompt + (limit or answer) - len(each.tokens) - 1 for each in drafters]
            planner = Planner(
                self.experience, dict(zip(outlooks, rooms, strict=True)), reading, 511 - len(texts)
            )
            chains = (each.chain(min(chain, room)) for each, room in zip(drafters, rooms, strict=True))
            drafts = finish(together(list(chains)) if chain else planner.drafts(), self.run)
            self.sizes.append(sum(len(draft.parents) for draft in drafts) / len(texts))
            rows = len(texts) + sum(len(draft.parents) for draft in drafts)
            with planner.verifying(partial(int, 0 if reading else rows)):
                self.spend(self.machine(rows + reading))
            for drafter, outlook, draft in zip(drafters, outlooks, drafts, strict=True):
                outlook.advance(draft, drafter.accept(draft))
            reading = 0
        rounds = sum(len(each.tokens) - prompt - 1 for each in drafters) / len(texts)
        return (self.machine(prompt * len(texts)) + rounds * self.machine(len(texts))) / self.spent

    def run(self, rows):
        self.last_rows = sum(rows)
        self.spend(self.share * self.machine(self.last_rows))


class Drafter:
    """Of one request, whose whole text it knows."""

    usual_rows = 2
    last_rows = property(lambda self: self.world.last_rows)

    def __init__(self, world, prompt, answer):
        self.world, self.text, self.tokens, self.cached = world, prompt + answer, list(prompt), 0

    def accept(self, draft):
        nodes = {pair: index for index, pair in enumerate(zip(draft.parents, draft.tokens, strict=True), 1)}
        node = accepted = 0
        for token in self.text[len(self.tokens) :]:
            self.tokens.append(token)
            if not (node := nodes.get((node, token))):
                break
            accepted += 1
        return accepted

    def chain(self, length):
        path = ()
        while len(path) < length:
            path += (next(iter((yield from self.rank([path]))[0][0])),)
        return Draft.chain(list(path))

    def behind(self):
        return len(self.tokens) - self.cached

    def begin(self, depth, rows=math.inf):
        self.cached = max(self.cached, len(self.tokens) - rows)
        return depth

    def rank(self, paths):
        yield [len(paths) if paths[0] else self.behind()]
        self.cached = len(self.tokens)
        self.world.passes.append(len(self.tokens))
        return [[self.ranking(len(self.tokens) + len(path))] for path in paths]

    def ranking(self, position):
        rng = random.Random(position * 7919 + self.text[position % len(self.text)])
        gap = rng.choice([0.3, 0.5, 1, 1.5, 3, 6])
        leads, tokens = [-gap * rank for rank in range(8)], list(range(8))
        if position < len(self.text) and rng.random() < self.world.skill(position):
            tokens[rng.choices(range(8), list(map(math.exp, leads)))[0]] = self.text[position]
        return dict(zip(tokens, leads, strict=True))

    def advance(self, accepted):
        if self.cached == len(self.tokens) - accepted - 1:
            self.cached += max(accepted - 1, 0)
