"""The planner's decisions, in the engine's own rounds on the replay harness's clock."""

import math
from random import Random
from statistics import fmean

import numpy as np
import pytest

from specfast.backends.trees import COST_TABLE
from specfast.planning.calibration import Calibration, Misses, NgramToken
from specfast.planning.costs import CostModel
from specfast.planning.host import HostCosts
from tests.planning.world import answer, cpu, engine, fresh, gpu, slow_cpu, speed_up

MACHINES = [cpu, slow_cpu, gpu]


def useless(position):
    return 0


@pytest.mark.parametrize("machine", MACHINES)
def test_it_beats_the_best_fixed_length(machine):
    auto, *fixed = (speed_up(engine(machine), Random(1), chain=length) for length in (None, *range(1, 8)))
    assert auto > max(fixed) > 1


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("costs", "drafter"),
    [({}, {"skill": useless}), ({"share": 1}, {}), ({"share": 0.9, "claimed_share": 0.1}, {})],
    ids=["useless", "as large as the target", "slower than it looks"],
)
def test_it_backs_off_from_a_drafter_that_does_not_pay(machine, costs, drafter):
    assert speed_up(engine(machine, **costs), Random(1), requests=1, chain=4, **drafter) < 0.8
    replay, rng = engine(machine, **costs), Random(1)
    assert speed_up(replay, rng, requests=1, **drafter) > 0.75  # It is still finding out.
    assert speed_up(replay, rng, **drafter) > 0.97


@pytest.mark.parametrize("machine", [cpu, slow_cpu])
def test_a_new_engine_gives_up_on_a_useless_drafter_within_a_few_tokens(machine):
    speed_up(replay := engine(machine), Random(1), requests=1, length=30, skill=useless)
    assert len(set(replay.draft_passes)) <= 8


def test_it_resumes_when_the_text_turns_predictable():
    speed_up(replay := engine(), Random(0), 1, length=1200, skill=lambda position: 0.97 * (position > 600))

    def passes(start):
        return sum(start <= position < start + 300 for position in replay.draft_passes)

    assert 0 < passes(300) < 75 and passes(800) > 200


@pytest.mark.parametrize("machine", MACHINES)
def test_it_drafts_less_as_the_batch_fills(machine):
    replay, sizes = engine(machine), []
    for batch in (1, 2, 4, 8):
        fixed = speed_up(engine(machine), Random(batch), 3, batch, chain=3)
        assert speed_up(replay, Random(batch), 3, batch) > 0.97 * max(1, fixed)
        sizes.append(fmean(replay.draft_sizes[batch]))
    assert sizes[0] > sizes[2] and sizes[0] > 2 * sizes[3]


def test_it_grows_trees_where_rows_are_cheap():
    """The planner's prior for the cost of a row is a CPU's in all three cases."""
    sizes = []
    for machine in (slow_cpu, cpu, gpu):
        speed_up(replay := engine(machine), Random(1))
        sizes.append(fmean(replay.draft_sizes[1][-100:]))
    assert sizes[0] < 2 < sizes[1] < 6 and sizes[2] > 16


@pytest.mark.parametrize(("machine", "least"), [(cpu, 3.3), (gpu, 8)])
def test_a_copy_is_drafted_by_lookup(machine, least):
    replay, text = engine(machine), fresh(rng := Random(0), 300)
    assert 299 / replay.generate([answer(rng, text, text)]).decode > least
    assert len(replay.draft_passes) < 25


@pytest.mark.parametrize("prompt", [1000, 4000])
@pytest.mark.parametrize("length", [2, 10])
def test_a_long_prompt_with_a_short_answer_does_not_lose(prompt, length):
    speed_up(replay := engine(), rng := Random(0), requests=1)
    assert speed_up(replay, rng, 1, prompt=prompt, length=length) > 0.98
    assert speed_up(replay, rng, 1, prompt=prompt, length=length, chain=4) < 0.95


def test_costs_follow_ratios_through_drift_and_interruptions():
    costs, rng = CostModel(6, 0.1), Random(0)
    for turn in range(600):
        rows, drafter = rng.choice([1, 2, 4, 8]), rng.random() < 0.5
        pace = (
            math.exp(0.2 * math.sin(turn / 40)) * rng.lognormvariate(0, 0.05) * (4 if turn % 100 == 9 else 1)
        )
        costs.observe(rows, pace * slow_cpu(rows) * (0.3 if drafter else 1), drafter)
    assert costs.current is None
    costs.update()
    costs = costs.current
    assert costs.verify[:8] == pytest.approx([slow_cpu(rows) for rows in range(1, 9)], rel=0.15)
    assert costs.draft(4) == pytest.approx(0.3 * slow_cpu(4), rel=0.1)
    assert costs.draft_rows(costs.draft(100) * 1.001) == 100


def test_a_prior_that_is_far_off_is_corrected_within_a_few_passes():
    costs = CostModel(4, 0.04)
    for _ in range(15):
        costs.observe(1, 1.0), costs.observe(1, 1.0, drafter=True)
    costs.update()
    assert costs.current.draft(1) == pytest.approx(1, rel=0.1)


def test_confidence_is_calibrated_on_what_was_right():
    calibration, rng, found, costs = Calibration(), Random(0), [], np.zeros((), COST_TABLE)
    top_k, ngram, misses = {1: 0, 2: -3}, NgramToken(9, 3), Misses(-3)  # It claims 95% for 1.
    for token in rng.choices([1, 2, 3, 9], [0.4, 0.2, 0.1, 0.3], k=3000):
        calibration.learn(token, top_k, ngram, misses)
        calibration.fill(costs)
        copies = float(costs["copies"][3])
        found.append(
            [
                *((1 - copies) * each for each in calibration.probabilities(top_k, misses.logit)),
                copies,
                calibration.continues(3),
            ]
        )
    assert [fmean(each) for each in zip(*found[1000:], strict=True)] == pytest.approx(
        [0.4, 0.2, 0.3, 0.3], abs=0.1
    )


def test_it_stops_planning_where_that_costs_more_than_it_saves():
    assert speed_up(engine(planning=2), Random(1), skill=useless) > 0.97
    assert speed_up(engine(planning=20), Random(1), requests=30) > 0.95
    assert speed_up(engine(planning=0.2), Random(1)) > 1.3


def test_it_launches_fewer_passes_where_idle_ones_are_dear():
    def mean_limit(share):
        replay, rng = engine(cpu, idle_share=share), Random(1)
        return fmean(
            speed_up(replay, rng, requests=1) and replay.stepper.planner.stats.passes for _ in range(12)
        )

    assert mean_limit(0.9) + 1 < mean_limit(0.01)


def test_it_stays_in_the_bucket_whose_rows_are_cheap():
    def stepped(rows):
        return 1 if rows <= 16 else 2

    speed_up(replay := engine(stepped, buckets=(1, 2, 4, 8, 16, 32, 64)), Random(1))
    assert 10 < fmean(replay.draft_sizes[1][-100:]) < 16


def test_one_requests_misses_do_not_bench_the_drafter_for_the_others():
    replay, rng = engine(gpu), Random(0)
    answers = [answer(rng, fresh(rng, 40), fresh(rng, 300), *skill) for skill in ([useless], [])]
    replay.generate(answers)
    assert len(replay.draft_sizes[2]) < 300 / 3  # The second ended after so many rounds.


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_whose_rows_are_dear_invests_nothing(seed):
    replay = engine(slow_cpu)
    assert speed_up(replay, Random(seed), requests=2, batch=8, length=60) > 0.985
    assert len(replay.draft_passes) < 30


def test_it_stops_reading_long_prompts_once_the_answers_have_been_short():
    def read_for_a_new_answer(earlier_length):
        speed_up(replay := engine(), rng := Random(0), prompt=600, length=earlier_length)
        replay.generate([answer(rng, fresh(rng, 600), fresh(rng, 4))])
        return replay.requests[0].read

    assert read_for_a_new_answer(4) < read_for_a_new_answer(100) / 4


def test_a_stall_in_the_first_planned_round_does_not_end_drafting():
    host = HostCosts()
    host.observe(planned=False, size=1, seconds=0.0003, pass_seconds=0.0065)
    host.observe(planned=True, size=1, seconds=2.5, pass_seconds=0.0065)
    host.charge_planning(size=1, saved=0, round_seconds=0.0068)
    assert host.should_plan(timed=False)


def test_the_planners_debt_is_repaid_within_a_thousand_rounds():
    host = HostCosts()
    host.observe(planned=False, size=1, seconds=0.0003, pass_seconds=10)
    host.observe(planned=True, size=1, seconds=2.5, pass_seconds=10)
    host.charge_planning(size=1, saved=0, round_seconds=0.0068)
    assert not host.should_plan(timed=False)
    for _ in range(1000):
        host.out_of_budget(now=0)
    assert host.should_plan(timed=False)
