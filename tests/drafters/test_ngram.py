"""N-gram lookup."""

import random

import pytest

from specfast import Engine
from specfast.drafters.ngram import History, Lookup, SuffixAutomaton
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
    draft = FixedRule(4, Lookup(tokens), None, None).draft(9)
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
    lookup = FixedRule(2, Lookup(tokens), None, None)
    assert not lookup.draft(9)
    tokens += [3, 4, 5, 3]
    assert lookup.draft(9).guess == [4, 5]


@pytest.fixture
def no_history():
    """Overrides the other tests' fixture, so that answers are kept here."""


def looked_up(tokens, history):
    lookup = Lookup(tokens, history)
    return lookup.find(), lookup.continuation(4)


def test_an_earlier_answer_is_found_but_not_its_prompt():
    history = History()
    history.add(list(range(100)), 50)
    assert looked_up([7, *range(60, 66)], history) == (4, [66, 67, 68, 69])
    assert looked_up(list(range(50)), history) == (21, [50, 51, 52, 53])
    assert looked_up(list(range(98)), history) == (21, [98, 99])
    assert looked_up(list(range(40)), history) == looked_up(list(range(100)), history) == (0, [])
    # Its own text wins.
    assert looked_up([*range(60, 66), 1, 2, *range(60, 66)], history) == (6, [1, 2, 60, 61])


def test_the_history_forgets_the_oldest_and_never_invents():
    rng, history, answers, found = random.Random(0), History(capacity=200), [], 0
    for length in [rng.randrange(30, 90) for _ in range(50)] + [999]:
        answers.append(rng.choices(range(250), k=length))
        history.add(answers[-1], 1)
        found += looked_up(answers[-1][:-4], history)[1] == answers[-1][-4:]
        for answer in answers:
            match, start = history.find(answer[:25])
            assert not match or bytes(answer[:25] + history.continuation(start, 1)) in bytes(answer)
    assert history.find(answers[0][:25]) == (0, 0) and found > 45  # A few are lost to collisions.


@pytest.mark.parametrize("speculate", [8, "auto"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_an_answer_helps_a_later_request_unless_they_are_kept_apart(target, prefix_cache, speculate):
    engine = Engine(target, draft="lookup", device="cpu", prefix_cache=prefix_cache)
    settings = {"temperature": 3, "seed": 0, "max_new_tokens": 60, "ignore_eos": True}
    first, second = (engine.generate("hello", speculate=rule, **settings) for rule in (0, speculate))
    assert second.token_ids == first.token_ids
    assert second.stats.accepted_by.get("lookup", 0) > 25 if prefix_cache else second.stats.accepted < 5
