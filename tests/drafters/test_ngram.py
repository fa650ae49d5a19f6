"""N-gram lookup."""

import random

import pytest

from specfast.drafters.ngram import SuffixAutomaton
from specfast.planning.fixed import FixedRule


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5]),
        ([1, 2, 7, 7, 7, 7, 3, 2, 8, 1, 2], [7, 7, 7, 7]),  # the longest, not the latest
        ([1, 5, 1, 6, 7, 8, 9, 1], [6, 7, 8, 9]),  # among equals, the latest
        ([9, 1, 2, 1, 2], [1, 2, 1, 2]),
    ],
)
def test_lookup(tokens, guess):
    draft = FixedRule(4, tokens, None, 0).draft(9)
    assert (draft.guess if draft else []) == guess


@pytest.mark.parametrize("letters", [1, 2, 3, 10])
def test_the_longest_repeated_suffix_equals_a_search(letters):
    rng, automaton, text = random.Random(letters), SuffixAutomaton(), b""
    for _ in range(400):
        text += bytes([rng.randrange(letters)])
        automaton.add(text[-1])
        assert automaton.match == max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
        assert text[len(text) - automaton.match :] + bytes(automaton.continuation(1)) in text


@pytest.mark.parametrize("letters", [1, 2, 1000])
def test_the_work_for_a_token_does_not_grow_with_the_text(letters):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    rng, automaton = random.Random(0), SuffixAutomaton()
    automaton._transitions = Counting(automaton._transitions)
    for _ in range(20_000):
        automaton.add(rng.randrange(letters))
    assert 20_000 < automaton._transitions.reads < 15 * 20_000


def test_lookup_follows_the_output():
    tokens = [1, 2]
    lookup = FixedRule(2, tokens, None, 0)
    assert not lookup.draft(9)
    tokens += [3, 4, 5, 3]
    assert lookup.draft(9).guess == [4, 5]
