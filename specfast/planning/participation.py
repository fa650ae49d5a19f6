"""Decides whose drafters run in a round, and how much unread text each may catch up on.

All times are in plain rounds. docs/planner.md has all rules and defines the symbols.
"""

from itertools import accumulate

import numpy as np

from specfast.backends.state import NODES
from specfast.drafters.base import Proposer
from specfast.planning.request_plan import RequestPlan
from specfast.planning.round import Forecast
from specfast.planning.stats import PlannerStats

_PROBE_ROWS = 16  # A drafter that is behind reads at least this many tokens, or sits the round out.
_REINVESTED_SHARE = 0.25  # The share of the time that drafting saves which may go into catching up.
_CATCH_UP_TOKENS = 12  # A drafter may spend in advance what it should save on this many tokens.
_MAX_CATCH_UP = 3.5  # The most plain rounds that a batch spends in advance.
_GOOD_DRAFTER = 0.75  # No time is spent in advance or on probes unless this acceptance rate would pay.


def choose_drafters(
    forecast: Forecast, requests: list[RequestPlan], stats: PlannerStats
) -> dict[RequestPlan, int]:
    """Returns the requests whose drafters run, with the most rows that each may take in the first pass."""
    gains = {
        request: _first_pass_gain(forecast, request, stats)
        for request in requests
        if request.proposer.first_pass_rows and request.max_draft
    }
    if not gains:
        return {}
    candidates = sorted(gains, key=gains.__getitem__, reverse=True)
    usual_rows = candidates[0].proposer.first_pass_rows
    # Each needs room for its first pass, and at least one row of the target's for a drafted token.
    del candidates[min((forecast.size + forecast.spare_rows) // usual_rows, forecast.spare_rows) :]

    # The k best take part, for the k with the largest saving = (their gains) / (B R) - D(their rows).
    total_gains = accumulate(gains[request] for request in candidates)
    total_rows = accumulate(min(request.proposer.pending_rows, usual_rows) for request in candidates)
    savings = [0.0] + [
        gain / forecast.batch_rate - forecast.costs.draft(rows)
        for gain, rows in zip(total_gains, total_rows, strict=True)
    ]
    saving = max(savings)
    count = savings.index(saving)
    allowed = {request: _catch_up_rows(forecast, request, saving, stats) for request in candidates[:count]}

    # One of the others may be probed: the best if none takes part, and else the one that is furthest behind.
    if left_out := candidates[count:]:
        probed = max(left_out, key=lambda request: request.proposer.pending_rows) if count else left_out[0]
        allowed[probed] = _probe_rows(forecast, probed, stats)

    for request, rows in allowed.items():
        if (rows_read := min(request.proposer.pending_rows, rows)) > usual_rows:
            # Catching up is charged to the request's savings, so that it does not lower the rate.
            request.saved -= (
                forecast.costs.draft(rows_read) - forecast.costs.draft(usual_rows)
            ) / _REINVESTED_SHARE
    return {request: rows for request, rows in allowed.items() if rows}


def _first_pass_gain(forecast: Forecast, request: RequestPlan, stats: PlannerStats) -> float:
    """Returns the tokens that a first pass should gain, net of what their rows in the target's pass cost.

        gain = P(the n-gram draft misses) * mean over recent passes of (sum of max(d p - threshold, 0))

    The sum is over a pass's nodes, whose probabilities are p. The discount d halves with each excess miss,
    so it reacts sooner than the mean does.
    """
    if not request.recent_passes:
        stats.init_request(request)
    ngram = forecast.ngrams[request.match]
    discount = 0.5 ** min(request.misses.excess, 99)
    least = ngram.threshold / discount
    paying = [probability for nodes in request.recent_passes for probability in nodes if probability > least]
    net = discount * sum(paying) - ngram.threshold * len(paying)
    return net / len(request.recent_passes) * ngram.miss_probability


def _catch_up_rows(forecast: Forecast, request: RequestPlan, saving: float, stats: PlannerStats) -> int:
    """Returns the rows that a drafter which pays may take in its first pass, or 0 if those are too few.

    `saving` is the time that the drafters should save the batch in this round.
    """
    # The time that it should save on each token: by this round's forecast or the last round's rate, whichever
    # is better, but no more than a good drafter would.
    batch_saving = min(max(saving, 1 - 1 / stats.rates[forecast.size]), _good_drafter_saving(forecast))
    per_token = batch_saving / forecast.size
    # It may spend an advance on the rest of the answer, or a share of what the request has already saved.
    tokens = min(_CATCH_UP_TOKENS, _REINVESTED_SHARE * stats.tokens_left(request.written))
    advance = min(tokens * per_token, _MAX_CATCH_UP / forecast.size)
    budget = max(advance, _REINVESTED_SHARE * request.saved)
    # Neither may exceed that share of what it can still save before the request's limit.
    budget = min(budget, _REINVESTED_SHARE * per_token * request.max_draft)
    usual_rows = request.proposer.first_pass_rows
    rows = max(forecast.costs.draft_rows(forecast.costs.draft(usual_rows) + budget), usual_rows)
    return rows if rows >= _fewest_rows(request.proposer) else 0


def _probe_rows(forecast: Forecast, request: RequestPlan, stats: PlannerStats) -> int:
    """Returns the rows for testing a drafter that seems not to pay, or 0. The probe budget pays for them.

    Only a drafter that is left out for its low acceptance is tested again. One that is too slow, or that is
    not needed beside a good n-gram draft, would be left out even if all its candidates were right.
    """
    ngram = forecast.ngrams[request.match]
    best_gain = ngram.miss_probability * max(request.proposer.first_pass_rows - 1, 1) * (1 - ngram.threshold)
    usual_cost = forecast.rate * forecast.costs.draft(request.proposer.first_pass_rows * forecast.size)
    if best_gain < usual_cost or request.proposer.first_pass_rows > forecast.size + forecast.spare_rows:
        return 0
    # Where rows are cheap it reads more, since a lack of context may be what keeps its acceptance low.
    rows = max(_fewest_rows(request.proposer), forecast.costs.draft_rows(2 * forecast.costs.draft(1)))
    cost = forecast.costs.draft(max(min(rows, request.proposer.pending_rows), 1))
    if stats.probe_budget < cost or not _good_drafter_saving(forecast):
        return 0
    stats.probe_budget = min(stats.probe_budget - cost, cost)  # At most one more probe stays saved up.
    return rows


def _good_drafter_saving(forecast: Forecast) -> float:
    """Returns the share of the time that a drafter with the acceptance rate a = _GOOD_DRAFTER could save.

    saving = 1 - min over n of (V(n B) + D(B)) / (1 + a + ... + a^n). A batch uses the mean cost and not the
    sampled one, because its margin is within the noise.
    """
    verify = forecast.costs.mean_verify if forecast.size > 1 else forecast.costs.verify
    nodes = np.arange(1, NODES)
    times = verify.take(nodes * forecast.size, mode="clip") + forecast.costs.draft(forecast.size)
    tokens = 1 + (_GOOD_DRAFTER**nodes).cumsum()
    return max(1 - float((times / tokens).min()), 0)


def _fewest_rows(proposer: Proposer) -> int:
    """Returns the least context that is worth running a drafter on."""
    return max(min(proposer.pending_rows, max(_PROBE_ROWS, proposer.first_pass_rows)), 1)
