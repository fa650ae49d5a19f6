"""Programs and files from the release 0.1.0 keep working. That release wrote all that is in stored/0.1.0."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specfast import AcceptanceHead, Engine
from specfast.checkpoint.acceptance_head import load
from specfast.settings import SAMPLING_DEFAULTS
from specfast.training.fit import forward
from tests.benchmarks.test_benchmarks import run

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"
RELEASE = STORED / "0.1.0"
# CHANGELOG.md has the upgrade step for each of these.
CHANGED = {
    "/settings/max_new_tokens",
    *(f"/commands/{command}/--max-new-tokens" for command in ("generate", "chat", "batch")),
    *(f"/commands/chat/--{name.replace('_', '-')}" for name in SAMPLING_DEFAULTS),
    "/commands/serve/--api-key",
    "/bodies/ChatBody/include_reasoning",
}
# It has these too. Listing the place of one would leave the rest of its signature unchecked.
CHANGED_TEXT = {
    "max_batch KEYWORD_ONLY 8": "max_batch KEYWORD_ONLY None",
    '"--max-batch": "<class \'int\'> 8': '"--max-batch": "int | None None',
}


def breaks(old, new, place=""):
    """Lists what has gone or changed. A dict may gain keys, and a signature optional last parameters."""
    if isinstance(old, dict):
        return [each for key in old for each in breaks(old[key], (new or {}).get(key), f"{place}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        optional = all(" _empty" not in str(each) and "KEYWORD" in str(each) for each in new[len(old) :])
        return [] if new[: len(old)] == old and optional else [place]
    return [] if old == new else [place]


def test_the_public_surface_still_holds_the_releases():
    done = subprocess.run([sys.executable, ROOT / "tests/surface.py", ROOT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    release = (RELEASE / "surface.json").read_text()
    for old, new in CHANGED_TEXT.items():
        release = release.replace(old, new)
    found = breaks(json.loads(release), json.loads(done.stdout))
    assert set(found) == CHANGED


def test_the_comparison_sees_a_break():
    old = {"flag": True, "call": ["a KEYWORD_ONLY 1"]}
    assert breaks(old, {"flag": True, "new": True, "call": [*old["call"], "b KEYWORD_ONLY 2"]}) == []
    assert breaks(old, {"call": ["a KEYWORD_ONLY 2"]}) == ["/flag", "/call"]
    assert breaks(old, {"flag": True, "call": [*old["call"], "b KEYWORD_ONLY _empty"]}) == ["/call"]


def test_a_head_that_the_release_trained_opens_whole_and_drafts(target, draft):
    expected = json.loads((RELEASE / "head-logits.json").read_text())
    logits = forward(load(RELEASE / "head"), torch.linspace(-2, 2, 78)[None])
    assert logits[0].tolist() == pytest.approx(expected, abs=1e-5)
    engine = Engine(target, draft=draft, device="cpu")
    plain, judged = (engine.generate("a", speculate=rule) for rule in (0, AcceptanceHead(RELEASE / "head")))
    assert judged.token_ids == plain.token_ids and judged.stats.accepted


def test_a_head_with_made_up_weights_gives_the_logits_worked_out_for_it():
    logits = forward(load(STORED / "head-1"), torch.ones(1, 4))
    assert logits[0].tolist() == pytest.approx([1.742804, 3.735609], abs=1e-5)


def test_results_that_the_release_saved_give_its_figures():
    report = run("report.py", RELEASE / "results.json", expected=[])
    found, expected = (
        re.findall(r"\d[\d.]*[%x]?", text) for text in (report, (RELEASE / "report.txt").read_text())
    )
    assert found == expected and "…" not in report


def test_a_batch_that_the_release_began_goes_on(target, tmp_path, monkeypatch, specfast_command):
    """The release ran this command without the third prompt."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, "model")
    out = Path(shutil.copy(RELEASE / "answers.jsonl", "answers.jsonl"))
    Path("prompts.jsonl").write_text('"one"\n{"turns": ["two", "more"]}\n"three"\n')
    command = (
        "batch",
        "model",
        "--prompts=prompts.jsonl",
        "--out=answers.jsonl",
        "--regex=[a-z]{5}",
        "--seed=1",
    )
    assert "another prompt" in specfast_command(*command, "--top-k=3", status=1).err
    assert "has 3 of 4 answers" in specfast_command(*command, status=0).err
    assert out.read_bytes().startswith((RELEASE / "answers.jsonl").read_bytes())
    assert [json.loads(line)["format_version"] for line in out.read_text().splitlines()] == [1, 1, 1, 2]
    assert "has all 4 answers" in specfast_command(*command, status=0).err
