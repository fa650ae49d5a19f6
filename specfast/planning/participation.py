"""Decides whose drafters run in a round, and how much unread text each may catch up on.

All times are in plain rounds. docs/planner.md has all rules and defines the symbols.
"""

import numpy as np

from specfast.backends.state import NODES
from specfast.drafters.base import Proposer
from specfast.planning.request_plan import RequestPlan
from specfast.planning.round import Round
from specfast.planning.stats import PlannerStats

_PROBE_ROWS = 16  # A drafter that is behind reads at least this many tokens, or sits the round out.
_REINVESTED_SHARE = 0.25  # The share of the time that drafting saves which may go into catching up.
_CATCH_UP_TOKENS = 12  # A drafter may spend in advance what it should save on this many tokens.
_MAX_CATCH_UP = 3.5  # The most plain rounds that a batch spends in advance.
_GOOD_DRAFTER = 0.75  # No time is spent in advance or on probes unless this acceptance rate would pay.


def choose_drafters(round: Round, requests: list[RequestPlan], stats: PlannerStats) -> dict[RequestPlan, int]:
    """Returns the requests whose drafters run, with the most rows that each may take in the first pass."""
    gains = {
        request: _first_pass_gain(round, request, stats)
        for request in requests
        if request.drafter.first_pass_rows and request.max_draft
    }
    if not gains:
        return {}
    candidates = sorted(gains, key=gains.__getitem__, reverse=True)
    usual_rows = candidates[0].drafter.first_pass_rows
    del candidates[min((round.size + round.spare_rows) // usual_rows, round.spare_rows) :]

    # The k best take part, for the k with the largest saving = (their gains) / (B R) - D(their rows).
    savings = [0.0]
    gain = 0.0
    rows = 0
    for request in candidates:
        gain += gains[request]
        rows += min(request.drafter.pending_rows, usual_rows)
        savings.append(gain / round.batch_rate - round.costs.draft(rows))
    saving = max(savings)
    count = savings.index(saving)
    allowed = {request: _catch_up_rows(round, request, saving, stats) for request in candidates[:count]}

    # One of the others may be probed: the best if none takes part, and else the one that is furthest behind.
    if left_out := candidates[count:]:
        probed = max(left_out, key=lambda request: request.drafter.pending_rows) if count else left_out[0]
        allowed[probed] = _probe_rows(round, probed, stats)

    for request, rows in allowed.items():
        if (rows_read := min(request.drafter.pending_rows, rows)) > usual_rows:
            # Catching up is charged to the request's savings, so that it does not lower the rate.
            request.saved -= (
                round.costs.draft(rows_read) - round.costs.draft(usual_rows)
            ) / _REINVESTED_SHARE
    return {request: rows for request, rows in allowed.items() if rows}


def _first_pass_gain(round: Round, request: RequestPlan, stats: PlannerStats) -> float:
    """Returns the tokens that a first pass should gain, net of what their rows in the target's pass cost.

    gain = P(the guess misses) * the mean over recent passes of the sum over nodes of max(d p - threshold, 0),
    where p is a node's probability. The discount d halves with each excess miss, ahead of the mean.
    """
    if not request.recent_passes:
        stats.init_request(request)
    guess = round.guesses[request.match]
    discount = 0.5 ** min(request.misses.excess, 99)
    least = guess.threshold / discount
    paying = [probability for nodes in request.recent_passes for probability in nodes if probability > least]
    net = discount * sum(paying) - guess.threshold * len(paying)
    return net / len(request.recent_passes) * guess.miss_probability


def _catch_up_rows(round: Round, request: RequestPlan, saving: float, stats: PlannerStats) -> int:
    """Returns the rows that a drafter which pays may take in its first pass, or 0 if those are too few.

    `saving` is the time that the drafters should save the batch in this round.
    """
    # The time that it should save on each token: by this round's forecast or the last round's rate, whichever
    # is better, but no more than a good drafter would.
    batch_saving = min(max(saving, 1 - 1 / stats.rates[round.size]), _good_drafter_saving(round))
    per_token = batch_saving / round.size
    # It may spend an advance on the rest of the answer, or a share of what the request has already saved.
    tokens = min(_CATCH_UP_TOKENS, _REINVESTED_SHARE * stats.tokens_left(request.written))
    advance = min(tokens * per_token, _MAX_CATCH_UP / round.size)
    budget = max(advance, _REINVESTED_SHARE * request.saved)
    # Neither may exceed that share of what it can still save before the request's limit.
    budget = min(budget, _REINVESTED_SHARE * per_token * request.max_draft)
    usual_rows = request.drafter.first_pass_rows
    rows = max(round.costs.draft_rows(round.costs.draft(usual_rows) + budget), usual_rows)
    return rows if rows >= _fewest_rows(request.drafter) else 0


def _probe_rows(round: Round, request: RequestPlan, stats: PlannerStats) -> int:
    """Returns the rows for testing a drafter that seems not to pay, or 0. The probe budget pays for them.

    Only a drafter that is left out for its low acceptance is tested again. One that is too slow, or that is
    not needed beside a good guess, would be left out even if all its candidates were right.
    """
    drafter = request.drafter
    guess = round.guesses[request.match]
    best_gain = guess.miss_probability * max(drafter.first_pass_rows - 1, 1) * (1 - guess.threshold)
    usual_cost = round.rate * round.costs.draft(drafter.first_pass_rows * round.size)
    if best_gain < usual_cost or drafter.first_pass_rows > round.size + round.spare_rows:
        return 0
    # Where rows are cheap it reads more, since a lack of context may be what keeps its acceptance low.
    rows = max(_fewest_rows(drafter), round.costs.draft_rows(2 * round.costs.draft(1)))
    cost = round.costs.draft(max(min(rows, drafter.pending_rows), 1))
    if stats.probe_budget < cost or not _good_drafter_saving(round):
        return 0
    stats.probe_budget = min(stats.probe_budget - cost, cost)  # At most one more probe stays saved up.
    return rows


def _good_drafter_saving(round: Round) -> float:
    """Returns the share of the time that a drafter with the acceptance rate a = _GOOD_DRAFTER could save.

    saving = 1 - min over n of (V(n B) + D(B)) / (1 + a + ... + a^n). A batch uses the mean cost and not the
    sampled one, because its margin is within the noise.
    """
    verify = round.costs.mean_verify if round.size > 1 else round.costs.verify
    nodes = np.arange(1, NODES)
    times = verify.take(nodes * round.size, mode="clip") + round.costs.draft(round.size)
    tokens = 1 + (_GOOD_DRAFTER**nodes).cumsum()
    return max(1 - float((times / tokens).min()), 0)


def _fewest_rows(drafter: Proposer) -> int:
    """Returns the least context that is worth running a drafter on."""
    return max(min(drafter.pending_rows, max(_PROBE_ROWS, drafter.first_pass_rows)), 1)
