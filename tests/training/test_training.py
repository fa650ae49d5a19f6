import json

import pytest
import torch
from transformers import LlamaForCausalLM

from specfast.training import fit, labels
from tests import tiny


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_labels_are_acceptance_probabilities_and_inputs_the_drafters_states(
    target, draft, temperature, monkeypatch
):
    engine, text = tiny.core(target, draft=draft, dtype="float32", device="cpu"), list(range(3, 110))
    runner, texts = engine.speculator.runner, []
    monkeypatch.setattr(
        runner,
        "teacher_force",
        lambda tokens, start, teacher_force=runner.teacher_force: (
            texts.append(tokens) or teacher_force(tokens, start)
        ),
    )
    monkeypatch.setattr(labels, "_TRUE_TOKENS", 0)
    found = labels.examples(
        engine.target.runner, runner, text, 7, temperature, 1, torch.Generator().manual_seed(0)
    )

    models = [LlamaForCausalLM.from_pretrained(each).requires_grad_(False) for each in (target, draft)]
    drawn = torch.tensor(texts[-1][7:])
    p, q = (
        (model(torch.tensor([text])).logits[0, 6:-1] / (temperature or 1e-6)).softmax(1)[range(100), drawn]
        for model in models
    )
    torch.testing.assert_close(found.probabilities, (p / q).clamp(max=1), atol=1e-3, rtol=0)
    states = models[1](torch.tensor(texts[-1:]), output_hidden_states=True).hidden_states[-1][0, 7:]
    torch.testing.assert_close(found.hidden, states.bfloat16(), atol=1e-3, rtol=0.01)
    assert 0.3 < found.probabilities.mean() < 0.95


@pytest.mark.parametrize("blocks", [0, 2])
def test_fitting_finds_the_weighted_optimum(blocks):
    """With a weight of 6 on rejections, a label of a gives a / (a + 6 (1 - a))."""
    kinds = torch.arange(4096) % 2
    examples = labels.Examples(torch.eye(8)[kinds].bfloat16(), torch.tensor([0.5, 0.9])[kinds])
    head = fit.fit(examples, blocks, 20, torch.device("cpu"), torch.Generator().manual_seed(0))
    assert fit.forward(head, examples.hidden[:2]).softmax(1)[:, 1].tolist() == pytest.approx(
        [1 / 7, 0.6], abs=0.01
    )
    assert fit.loss(head, examples) < fit.loss(fit.constant(examples), examples)


@pytest.fixture
def run(monkeypatch, specfast_command, tmp_path, target, draft):
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, status=0):
        own = ["--prompts=prompts.txt", "--out=head"] if command == "train-head" else []
        common = target, f"--draft={draft}", "--max-new-tokens=20"
        return specfast_command(command, *common, *own, *arguments, status=status)

    return run


def test_train_a_head_and_use_it(run, tmp_path):
    assert "held-out" in run("train-head", "--layers=2").out
    config = json.loads((tmp_path / "head" / "config.json").read_text())
    assert (config["hidden_size"], config["num_layers"], config["specfast_format_version"]) == (78, 2, 1)
    flags = "--speculate=head:head", "--stop-threshold=0", "--bound", "3", "9", "--json"
    judged, fixed = (
        json.loads(run("generate", "hi", *each).out) for each in (flags, ["--speculate=3", "--json"])
    )
    assert (judged["token_ids"], judged["stats"]["drafted"]) == (
        fixed["token_ids"],
        fixed["stats"]["drafted"],
    )
    assert "already exists" in run("train-head", status=1).err
    assert "go with --speculate head" in run("generate", "hi", "--stop-threshold=0.5", status=1).err


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--draft=lookup", "name one with --draft"),
        ("--max-context=20", "prompts.txt, line 1: the prompt has"),
        ("--prompts=absent.txt", "cannot read absent.txt"),
        ("--prompts=~absent.txt", "cannot read ~absent.txt"),
        ("--out=prompts.txt/head", "cannot write"),
        ("--epochs=0", "--epochs"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(run, tmp_path, flag, cause):
    assert cause in run("train-head", flag, status=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.txt"]


def test_a_head_that_diverged_is_not_saved(run, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "_RATE", 1e30)
    assert "diverged" in run("train-head", status=1).err and not (tmp_path / "head").exists()


def test_a_save_that_fails_midway_leaves_nothing(run, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full)
    assert "No space" in run("train-head", status=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.txt"]


def test_a_head_is_kept_if_its_folder_has_been_taken_meanwhile(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        fit, "loss", lambda *_: (tmp_path / "head" / "taken").mkdir(parents=True, exist_ok=True) or 1.0
    )
    assert "it is saved as" in run("train-head", status=1).err
    assert len(list(tmp_path.glob("head.*/head/model.safetensors"))) == 1
