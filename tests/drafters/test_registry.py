"""The drafter of docs/architecture.md, added as that page says."""

import json
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from specfast import Tree
from specfast.drafters import kinds, registry
from tests import tiny
from tests.engine.test_exactness import PROMPT, assert_exact

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@pytest.fixture
def bigram(tmp_path, target, engine, monkeypatch):
    """Puts the example into the package, and returns an engine whose table is learnt from one answer."""
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "bigram.py").write_text(example)
    tokens = engine.generate(PROMPT, max_new_tokens=70, ignore_eos=True).token_ids
    # The last key would get it refused, if no kind claimed it.
    config = {"model_type": "bigram", "next": dict(pairwise(tokens)), "speculators_model_type": "x"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_KINDS", [*registry._KINDS])
    yield tiny.core(target, draft=tmp_path, device="cpu")
    del sys.modules["specfast.drafters.kinds.bigram"]


def test_it_drafts_by_every_rule_and_changes_nothing(bigram):
    assert min(assert_exact(bigram)) > 50
    for speculate in (3, Tree(5), "auto"):
        assert bigram.generate(PROMPT, speculate=speculate, max_new_tokens=70, ignore_eos=True).stats.accepted


def test_rejection_sampling_treats_its_guesses_as_certain(bigram):
    settings = {"temperature": 0.3, "seed": 0, "max_new_tokens": 70, "ignore_eos": True}
    result = bigram.generate(PROMPT, acceptance="rejection", **settings)
    assert (
        result.stats.drafted
        and result.token_ids == bigram.generate(PROMPT, speculate=0, **settings).token_ids
    )
