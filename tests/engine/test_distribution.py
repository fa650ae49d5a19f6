"""Sampled sequences fit the target's joint distribution, as transformers computes it."""

import itertools
import math
from collections import Counter

import pytest
import torch
from transformers import LlamaForCausalLM, generation

from specfast import AcceptanceHead, Engine, Tree
from specfast.backends.reference import sampling
from tests import tiny
from tests.drafters import eager_dflash
from tests.drafters.test_acceptance_head import save_head

SHAPE = {"vocab_size": 5, "hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
PROMPT, LENGTH = [0, 1, 2, 3, 4, 0, 2, 4, 1, 3, 0], 4
FILTERS = {"temperature": 0.9, "top_k": 4, "top_p": 0.9}
SIGNIFICANCE = 1e-4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two unrelated models."""
    return [
        tiny.save_model(tmp_path_factory.mktemp("five"), seed, tokenizer=None, **SHAPE) for seed in (0, 1)
    ]


def joint(folder):
    model = LlamaForCausalLM.from_pretrained(folder)
    warpers = [
        generation.TemperatureLogitsWarper(0.9),
        generation.TopKLogitsWarper(4),
        generation.TopPLogitsWarper(0.9),
    ]
    sequences = torch.tensor(list(itertools.product(range(5), repeat=LENGTH)))
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(PROMPT).expand(len(sequences), -1), sequences], 1)).logits
    filtered = generation.LogitsProcessorList(warpers)(None, logits[:, -LENGTH - 1 : -1].flatten(0, 1))
    chances = filtered.softmax(-1).gather(1, sequences.view(-1, 1)).view(-1, LENGTH).prod(1)
    return dict(zip(map(tuple, sequences.tolist()), chances.tolist(), strict=True))


@pytest.fixture(scope="module")
def expected(models):
    target, draft = map(joint, models)
    assert sum(abs(target[sequence] - draft[sequence]) for sequence in target) / 2 > 0.5  # far apart
    return target


def p_value(engine, expected, samples, **settings):
    """Returns the p-value of Pearson's chi-square test, with the rare sequences pooled in one cell."""
    results = [
        engine.generate(PROMPT, max_new_tokens=LENGTH, ignore_eos=True, seed=seed, **FILTERS, **settings)
        for seed in range(samples)
    ]
    if settings["speculate"] != 0:
        accepted, drafted = (sum(getattr(r.stats, name) for r in results) for name in ("accepted", "drafted"))
        assert 0 < accepted < drafted
    counts = Counter(tuple(result.token_ids) for result in results)
    assert all(expected[sequence] > 0 for sequence in counts)
    common = [sequence for sequence, chance in expected.items() if chance * samples >= 5]
    cells = [(counts[sequence], expected[sequence] * samples) for sequence in common]
    cells.append((samples - sum(seen for seen, _ in cells), samples - sum(due for _, due in cells)))
    statistic = math.fsum((seen - due) ** 2 / due for seen, due in cells)
    return float(torch.special.gammaincc(torch.tensor(len(common) / 2), torch.tensor(statistic / 2)))


RULES = [
    *itertools.product(["match", "rejection"], [1, 2, "heuristic", "auto"]),
    ("match", 0),
    ("match", Tree(5)),
]
EVERYDAY = [("model", "match", "auto"), ("model", "rejection", 2), ("lookup", "rejection", 2)]
CASES = [(drafter, *rule) for drafter in ("model", "lookup") for rule in RULES]


@pytest.mark.parametrize(
    ("drafter", "acceptance", "speculate"),
    [case if case in EVERYDAY else tiny.slow(*case) for case in CASES],
)
@pytest.mark.usefixtures("always_planning", "no_history")
def test_sequences_fit(models, expected, drafter, acceptance, speculate):
    engine = Engine(models[0], draft=models[1] if drafter == "model" else drafter, device="cpu", threads=1)
    assert p_value(engine, expected, 3000, acceptance=acceptance, speculate=speculate) > SIGNIFICANCE


@pytest.mark.slow
@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.parametrize("kind", ["block", "head"])
def test_sequences_fit_with_a_block_or_a_head(tmp_path, models, expected, kind, acceptance):
    if kind == "block":
        draft, speculate = eager_dflash.save(tmp_path / kind, models[0], layer_ids=[0]), "block"
    else:
        draft, speculate = models[1], AcceptanceHead(save_head(tmp_path / kind, hidden=12)[0], bound=(1, 3))
    engine = Engine(models[0], draft=draft, device="cpu", threads=1)
    assert p_value(engine, expected, 3000, acceptance=acceptance, speculate=speculate) > SIGNIFICANCE


def redraw_from_p(target, q, token):
    """The classic slip: after a rejection, draw from p instead of max(0, p - q)."""
    p = target.scores.softmax(0)
    if sampling.uniform(*target.key, sampling.Stream.TEST, 1, p.device) * q[token] < p[token]:
        return token
    return int(target.with_noise(sampling.Stream.REDRAW).argmax())


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [False, True])
def test_the_test_tells_a_wrong_rule_from_the_right_one(models, expected, monkeypatch, wrong):
    if wrong:
        monkeypatch.setattr(sampling, "_ratio_test", redraw_from_p)
    engine = Engine(models[0], draft=models[1], device="cpu", backend="reference")
    assert (p_value(engine, expected, 2000, acceptance="rejection", speculate=2) < SIGNIFICANCE) == wrong
