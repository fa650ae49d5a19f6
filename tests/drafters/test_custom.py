"""A user's own drafter."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import specfast
from specfast import Engine, SettingError, Tree
from tests import tiny
from tests.engine.test_exactness import PROMPT, assert_exact
from tests.tiny import outcome

SETTINGS = {"max_new_tokens": 40, "ignore_eos": True}


class Proposing:
    def __init__(self, propose):
        self.propose = propose


@pytest.fixture
def answer(engine):
    return engine.generate(PROMPT, speculate=0, **SETTINGS)


def knowing(answer, wrap=list):
    text = answer.prompt_token_ids + answer.token_ids
    return Proposing(lambda ids: wrap(text[len(ids) :]))


@pytest.mark.parametrize("wrap", [list, tuple, iter, np.array, torch.tensor])
def test_a_drafter_that_knows_the_answer(target, answer, wrap):
    engine = Engine(target, draft=knowing(answer, wrap), device="cpu", prefix_cache=False)
    result = engine.generate(PROMPT, speculate=12, **SETTINGS)
    assert outcome(result) == outcome(answer) and result.stats.round_lengths == [13] * 3
    assert engine.drafter_name == "Proposing" and result.stats.accepted_by == {"Proposing": 36}
    for speculate in ("auto", Tree(5), "heuristic"):
        assert engine.generate(PROMPT, speculate=speculate, **SETTINGS).stats.accepted_by["Proposing"] > 15


@pytest.mark.parametrize(
    ("propose", "cause"),
    [
        (lambda ids: 1 / 0, "ZeroDivisionError"),
        (lambda ids: None, "not iterable"),
        (lambda ids: "text", "'t' is no token id"),
        (lambda ids: [267], "267 is no token id from 0 to 266"),
        (lambda ids: [-1], "-1 is no token id"),
        (lambda ids: [2**70], "is no token id"),
        (lambda ids: [1.0], "1.0 is no token id"),
        (lambda ids: [[1]], "[1] is no token id"),
        (lambda ids: ids.clear() or [], None),
        (lambda ids: itertools.repeat(5), None),
    ],
)
def test_nonsense_changes_nothing_and_is_reported_once(target, answer, caplog, propose, cause):
    engine = Engine(target, draft=Proposing(propose), device="cpu")
    for speculate in (4, "auto"):
        caplog.clear()
        assert outcome(engine.generate(PROMPT, speculate=speculate, **SETTINGS)) == outcome(answer)
        assert [cause in message for message in caplog.messages] == [True] * bool(cause)


def test_failing_on_one_request_does_not_harm_another(target, answer):
    good = knowing(answer)
    engine = Engine(
        target, draft=Proposing(lambda ids: 1 / 0 if ids[0] == 9 else good.propose(ids)), device="cpu"
    )
    failed, other = engine.generate([[9], PROMPT], speculate=12, **SETTINGS)
    assert (failed.stats.drafted, len(failed.token_ids), other.stats.accepted) == (0, 40, 36)


def test_calling_its_own_engine_is_an_error_and_no_deadlock(target, answer, caplog):
    engine = Engine(target, draft=Proposing(lambda ids: engine.generate(ids).token_ids), device="cpu")
    assert outcome(engine.generate(PROMPT, speculate=4, **SETTINGS)) == outcome(answer)
    assert "cannot use the engine that it drafts for" in caplog.text


@pytest.mark.parametrize("draft", [object(), 3, specfast.Drafter, Proposing(None)])
def test_what_cannot_propose_is_refused(target, draft):
    with pytest.raises(SettingError, match="an instance with a method propose"):
        Engine(target, draft=draft)


def test_the_example_in_the_docs(target):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    (example,) = (
        each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def propose" in each
    )
    exec(example.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(target)), names := {"specfast": specfast})
    assert names["engine"].drafter_name == "Bigrams"
    assert assert_exact(tiny.core(target, draft=names["Bigrams"](), device="cpu"), length=40)[0] > 10
