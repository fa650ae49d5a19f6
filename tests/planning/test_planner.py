"""The planner's decisions, on a fake clock."""

import random
from statistics import fmean, harmonic_mean

import pytest

from specfast.drafters.base import finish
from specfast.planning.calibration import Calibration, Repeat
from specfast.planning.costs import Costs
from specfast.planning.guesses import Guesses, draft_of
from tests.planning.world import World, cpu, fresh, gpu, slow_cpu


def speed_up(world, length=None, requests=8, prompt=40, answer=150):
    rng = random.Random(1)
    return harmonic_mean(
        [world.generate(fresh(rng, prompt), fresh(rng, answer), chain=length) for _ in range(requests)]
    )


@pytest.mark.parametrize("machine", [cpu, slow_cpu, gpu])
def test_it_beats_the_best_fixed_length(machine):
    assert speed_up(World(machine)) > max(speed_up(World(machine), length) for length in range(1, 8)) > 1


@pytest.mark.parametrize("machine", [cpu, slow_cpu, gpu])
@pytest.mark.parametrize(
    "drafter",
    [{"skill": lambda _: 0}, {"share": 1}, {"share": 0.9, "claimed_share": 0.1}],
    ids=["useless", "as large as the target", "slower than it looks"],
)
def test_it_backs_off_from_a_drafter_that_does_not_pay(machine, drafter):
    assert speed_up(World(machine, **drafter), 4, requests=1) < 0.8
    world = World(machine, **drafter)
    assert speed_up(world, requests=1) > 0.75  # while it finds out
    assert speed_up(world) > 0.97


@pytest.mark.parametrize("machine", [cpu, slow_cpu])
def test_a_new_engine_gives_up_on_a_useless_drafter_within_a_few_tokens(machine):
    world = World(machine, skill=lambda _: 0)
    speed_up(world, requests=1, answer=30)
    assert len(set(world.passes)) <= 8


def test_it_resumes_when_the_text_turns_predictable():
    world, rng = World(skill=lambda position: 0.97 * (position > 600)), random.Random(0)
    world.generate(fresh(rng, 40), fresh(rng, 1200))

    def passes(start):
        return sum(start <= position < start + 300 for position in world.passes)

    assert 0 < passes(300) < 75 and passes(800) > 200


@pytest.mark.parametrize("machine", [cpu, slow_cpu, gpu])
def test_it_drafts_less_as_the_batch_fills(machine):
    def speed_up(world, count, chain=None):
        batches = ([(fresh(rng, 40), fresh(rng, 150)) for _ in range(count)] for _ in range(3))
        return harmonic_mean([world.together(texts, chain=chain) for texts in batches])

    world, rng, sizes = World(machine), random.Random(0), []
    for count in (1, 2, 4, 8):
        assert speed_up(world, count) > 0.97 * max(1, speed_up(World(machine), count, chain=3))
        sizes.append(fmean(world.sizes[-30:]))
    assert sizes[0] > sizes[2] and sizes[0] > 2 * sizes[3]


def test_it_grows_trees_where_rows_are_cheap():
    """Whatever its first guess at their cost, which here is a CPU's."""
    sizes = []
    for machine in (slow_cpu, cpu, gpu):
        speed_up(world := World(machine))
        sizes.append(fmean(world.sizes[-100:]))
    assert sizes[0] < 2 < sizes[1] < 6 and sizes[2] > 16


@pytest.mark.parametrize(("machine", "least"), [(cpu, 3.3), (gpu, 8)])
def test_a_copy_is_drafted_by_lookup(machine, least):
    world, text = World(machine), fresh(random.Random(0), 300)
    world.generate(text, text)
    assert (machine(300) + 299) / world.spent > 1 and 299 / (world.spent - machine(300)) > least
    assert len(world.passes) < 25


@pytest.mark.parametrize("prompt", [1000, 4000])
@pytest.mark.parametrize("answer", [2, 10])
def test_a_long_prompt_with_a_short_answer_does_not_lose(prompt, answer):
    world, rng = World(), random.Random(0)
    speed_up(world, requests=1)
    request = fresh(rng, prompt), fresh(rng, answer), 256
    assert world.generate(*request) > 0.98
    assert world.generate(*request, chain=4) < 0.95


def test_costs_follow_ratios_through_drift_and_interruptions():
    world, costs, rng = World(), Costs(6, 0.1), random.Random(0)
    world.spent = 0
    for _ in range(600):
        rows, drafter, start = rng.choice([1, 2, 4, 8]), rng.random() < 0.5, world.now
        world.spend(slow_cpu(rows) * (0.3 if drafter else 1))
        costs.observe(rows, world.now - start, drafter)
    prices = costs.prices()
    assert prices.verify[:8] == pytest.approx([slow_cpu(rows) for rows in range(1, 9)], rel=0.15)
    assert prices.draft(4) == pytest.approx(0.3 * slow_cpu(4), rel=0.1)
    assert prices.draft_rows(prices.draft(100) * 1.001) == 100


def test_confidence_is_calibrated_on_what_was_right():
    calibration, rng, found = Calibration(), random.Random(0), []
    ranking, repeat = {1: 0, 2: -3}, Repeat(9, 3)  # it claims 95% for 1
    for token in rng.choices([1, 2, 3, 9], [0.4, 0.2, 0.1, 0.3], k=3000):
        calibration.learn(token, ranking, repeat)
        found.append([*calibration.chances(ranking, repeat).values(), calibration.chances(None, repeat)[9]])
    assert [fmean(each) for each in zip(*found[1000:], strict=True)] == pytest.approx(
        [0.4, 0.2, 0.3, 0.3], abs=0.1
    )


def test_lookup_and_drafter_share_one_tree():
    class Drafter:
        def rank(self, paths):
            yield from ()
            return [[{1: 0, 7: -1}] if not path else [{2: 0}] for path in paths]

    guesses = Guesses(Calibration(), 3, sequel=[7, 8, 9], match=8)
    finish(guesses.rank(Drafter(), guesses.best(0)))
    finish(guesses.rank(Drafter(), guesses.frontier(guesses.best(63))))
    nodes = guesses.best(63)
    assert sorted(node.path for node in nodes) == [(), (1,), (1, 2), (7,), (7, 2), (7, 8), (7, 8, 9)]
    draft = draft_of(nodes)
    assert [(*nodes[p].path, t) for p, t in zip(draft.parents, draft.tokens, strict=True)] == [
        n.path for n in nodes[1:]
    ]
