"""The command `specfast bench`."""

import pytest

from specfast import Stats
from specfast.bench.diagnosis import diagnose
from specfast.bench.turns import Turn


def turn(tokens, draft, verify, host):
    """Has ten rounds of these seconds, against plain rounds of 1."""
    seconds = 10 * draft, 10 * verify, 10 * host
    own = Stats(
        5, 0, 30, 20, 11, 1, 10 * tokens / sum(seconds), [tokens] * 10, *seconds, {"lookup": 3, "small": 17}
    )
    plain = Stats(5, 0, 0, 0, 31, 1, 1, [1] * 10 * tokens, 0, 9.9 * tokens, 0.1 * tokens)
    return Turn("talk", "line 1", 1, {"0": plain, "auto": own}, [], 8e9, 10e9)


def test_the_report():
    assert diagnose([turn(3, 0.3, 1.1, 0.1)], "small")[:-1] == [
        "plain decoding: 1.0 tokens/s, at 80% of the memory's 10 GB/s",
        "speculation: 2.0 tokens/s, 2.00 times as fast (2.00 to 2.00 by prompt)",
        "with the prompts' prefill: 1.94 times as fast",
        "the same tokens on 1 of 1 prompts",
        "a round: 3.00 tokens in 1500.0 ms, against 1 in 1000.0 ms",
        "its time: target 73%, drafter 20%, host 7%",
        "accepted tokens: 17 from small, 3 from lookup",
    ]


@pytest.mark.parametrize(
    ("round", "drafter", "limit"),
    [
        ((3, 0.3, 1.1, 0.1), "small", "the drafter's own passes"),
        ((3, 0.3, 1.5, 0.1), "small", "costs the target arithmetic"),
        ((3, 0.1, 1.1, 0.4), "small", "the host's work"),
        ((3, 0.05, 1.05, 0.02), "small", "right more often"),
        ((1, 0.3, 1.1, 0.1), "small", "seldom right"),
        ((1, 0, 1.1, 0.1), "lookup", "text that repeats"),
    ],
)
def test_it_names_the_limit(round, drafter, limit):
    assert limit in diagnose([turn(*round)], drafter)[-1]


def test_it_runs_its_own_prompts_or_a_users_until_the_time_is_up(specfast_command, tmp_path, target, draft):
    common = "bench", target, f"--draft={draft}", "--device=cpu", "--max-new-tokens=20"
    out = specfast_command(*common, "--seconds=0", status=0).out
    assert (
        f"drafting by {draft}" in out
        and "the same tokens on 1 of 1 prompts" in out
        and "what limits it" in out
    )
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    assert "on 3 of 3 prompts" in specfast_command(*common, f"--prompts={tmp_path}/prompts.txt", status=0).out


@pytest.mark.parametrize(
    "flag", ["--draft=none", "--seconds=-1", "--max-new-tokens=1", "--prompts=missing.txt"]
)
def test_a_bad_flag_is_named_before_a_model_loads(specfast_command, flag):
    assert flag.partition("=")[2] in specfast_command("bench", "no/model", flag, status=1).err
