import random

import pytest

from specfast.text.answers import AnswerFormat, AnswerReader, Thinking
from specfast.text.asides import Asides
from specfast.text.events import Parts
from specfast.text.stop_strings import StopStrings
from specfast.text.tool_formats.gemma import GemmaFormat
from specfast.text.tool_formats.granite import GraniteFormat
from specfast.text.tool_formats.harmony import HarmonyFormat
from specfast.text.tool_formats.hermes import HermesFormat
from tests import tiny

PLAIN = AnswerFormat()
THINKS = AnswerFormat(Thinking.MAYBE)
GRANITE = AnswerFormat(Thinking.MAYBE, GraniteFormat())
GEMMA = AnswerFormat(Thinking.MAYBE, GemmaFormat())
HARMONY = AnswerFormat(Thinking.MAYBE, HarmonyFormat())
ANALYSIS = "<|channel|>analysis<|message|>As an assistant.<|end|><|start|>assistant"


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
    watcher = StopStrings(stops, {}, PLAIN)
    assert [watcher.add(0, piece, last=i == len(given) - 1) for i, piece in enumerate(given)] == passed
    assert watcher.found in (stops if found else [None])


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [("<|end|>", "ab", True), ("b<|end|>c", "a", True), ("end", "abcd", False), ("x<|end|>", "abcd", False)],
)
def test_a_skipped_special_token_counts_only_where_it_is_spelt_out(stop, text, found):
    watcher, passed = StopStrings([stop], {7: "<|end|>"}, PLAIN), ""
    for token, piece in [(1, "ab"), (7, ""), (2, "c"), (3, "d")]:
        if not watcher.found:
            passed += watcher.add(token, piece, last=token == 3)
    assert (passed, watcher.found) == (text, stop if found else None)


def stopped(answer, stop, pieces, too_early=0):
    watcher, passed = StopStrings([stop], {}, answer), ""
    for index, piece in enumerate(pieces):
        passed += watcher.add(0, piece, last=index == len(pieces) - 1, counts=index >= too_early)
        if watcher.found:
            break
    return passed, watcher.found


@pytest.mark.parametrize(
    ("answer", "kept", "stop", "rest"),
    [
        (THINKS, "\n<think>\na\n\nb\n</think>\n\nYes.", "\n", "More."),
        (THINKS, "<think>a < b</think>a ", "<", " b"),
        (THINKS, "", "<thing", "s>"),
        (THINKS, "", "\n", "Yes."),
        (PLAIN, "<think>a", ".", "</think>b."),
        (AnswerFormat(Thinking.OPEN), "a.</think>b", ".", "c"),
        (GRANITE, "<think>a > b</think><response>Yes</response>", ">", ""),
        (GEMMA, "<|channel>thought\nHm.<channel|>a<|channel>thought\nA thought<channel|>A ", "thought", "."),
        (GEMMA, "a<|channel>thought\nHm.<channel|>b ", "ab", ""),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Your ", "assistant", " is here."),
        (HARMONY, f'{ANALYSIS}<|channel|>commentary to=functions.f<|message|>{{"a": 1', ".", "5}"),
        # A stop string that names a tag counts anywhere.
        (THINKS, "<think>a", "</think>", "b"),
        (THINKS, "<think>a", ".\n</think>", "b"),
        (HARMONY, "<|channel|>analysis<|message|>a", "<|end|>", "<|start|>"),
    ],
)
def test_a_stop_string_counts_outside_reasoning_and_headers(answer, kept, stop, rest):
    text = kept + stop + rest
    assert stopped(answer, stop, [text]) == stopped(answer, stop, text) == (kept, stop)


def test_reasoning_is_not_held_back_for_a_stop_string():
    watcher = StopStrings(["ab"], {}, THINKS)
    assert [watcher.add(0, piece, last=False) for piece in ("<think>x", "a", "b")] == ["<think>x", "a", "b"]


@pytest.mark.parametrize(("too_early", "kept"), [(0, ""), (1, "\na"), (3, "\na\nb")])
def test_text_that_came_too_early_does_not_count_once_it_proves_to_be_no_reasoning(too_early, kept):
    assert stopped(THINKS, "\n", "\na\nb\n", too_early) == (kept, "\n")


@pytest.mark.parametrize("format", [HermesFormat(), GraniteFormat(), GemmaFormat(), HarmonyFormat()])
@pytest.mark.parametrize("thinking", Thinking)
def test_what_is_no_aside_is_the_content(format, thinking):
    generator = random.Random(0)
    answer = AnswerFormat(thinking, format)
    for _ in range(200):
        text = "".join(generator.choices([*format.tags, "a", "<", " ", "\n"], k=8))
        asides = Asides(answer)
        spans = [span for character in text for span in asides.add(character, last=False)]
        spans += asides.add("", last=True)
        content = Parts.of(AnswerReader(answer).finish(text, cut_off=True)).content
        assert "".join(span.text for span in spans) == text
        assert "".join(span.text for span in spans if not span.is_aside) == content


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_as_a_stop_string_ends_a_request(engine, skip):
    result = engine.generate("a", logit_bias={tiny.BOS: 99}, stop="<s>", skip_special_tokens=skip)
    assert (result.token_ids, result.text, result.finish_reason) == ([tiny.BOS], "", "stop")
