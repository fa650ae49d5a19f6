import pytest

from specfast.text.stop_strings import StopStrings
from tests import tiny


@pytest.mark.parametrize(
    ("stops", "given", "passed", "found"),
    [
        (["END"], ["a E", "N", "ough"], ["a ", "", "ENough"], False),
        (["END"], ["a E", "N", "Ds"], ["a ", "", ""], True),
        (["END"], ["a", " EN"], ["a", " EN"], False),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", ""], True),
        (["cd", "bcde"], ["abcdef"], ["a"], True),
    ],
)
def test_stop_strings(stops, given, passed, found):
    watcher = StopStrings(stops, {})
    assert [watcher.add(0, piece, last=i == len(given) - 1) for i, piece in enumerate(given)] == passed
    assert watcher.found in (stops if found else [None])


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [("<|end|>", "ab", True), ("b<|end|>c", "a", True), ("end", "abcd", False), ("x<|end|>", "abcd", False)],
)
def test_a_skipped_special_token_counts_only_where_it_is_spelt_out(stop, text, found):
    watcher, passed = StopStrings([stop], {7: "<|end|>"}), ""
    for token, piece in [(1, "ab"), (7, ""), (2, "c"), (3, "d")]:
        if not watcher.found:
            passed += watcher.add(token, piece, last=token == 3)
    assert (passed, watcher.found) == (text, stop if found else None)


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_as_a_stop_string_ends_a_request(engine, skip):
    result = engine.generate("a", logit_bias={tiny.BOS: 99}, stop="<s>", skip_special_tokens=skip)
    assert (result.token_ids, result.text, result.finish_reason) == ([tiny.BOS], "", "stop")
