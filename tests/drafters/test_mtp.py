"""The MTP layer, against one that is put together from transformers' own modules."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from specfast import Engine
from tests import tiny
from tests.engine.test_hybrid import FEW, assert_trees_are_exact
from tests.models.test_decoder import IDS, transformers_model


@pytest.fixture(scope="module", params=tiny.RECURRENT)
def models(request, tmp_path_factory):
    return tiny.save_with_mtp(tmp_path_factory.mktemp("mtp"), **tiny.RECURRENT[request.param])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@torch.no_grad()
def test_the_logits_of_a_chain(models, backend, monkeypatch):
    engine, found = tiny.core(models[0], dtype="float32", device="cpu", backend=backend), []
    replay = engine.speculator.runner.replay
    monkeypatch.setattr(
        engine.speculator.runner,
        "replay",
        lambda rows: [replay(rows), found.append(engine.speculator.decoder.logits[0].clone())][0],
    )
    tokens = (
        IDS[:30] + engine.generate(IDS[:30], speculate=3, max_new_tokens=5, ignore_eos=True).token_ids[:1]
    )

    target, layer = map(transformers_model, models)
    weights, hidden = (
        load_file(models[0] / "model.safetensors"),
        target.model(torch.tensor([tokens[:-1]])).last_hidden_state[0],
    )
    for logits in found[:3]:
        parts = {"embedding": target.model.embed_tokens(torch.tensor(tokens[1:])), "hidden": hidden}
        normed = [
            torch.rms_norm(x, [78], 1 + weights[f"mtp.pre_fc_norm_{part}.weight"], 1e-6)
            for part, x in parts.items()
        ]
        last = layer.model(
            inputs_embeds=(torch.cat(normed, 1) @ weights["mtp.fc.weight"].T)[None]
        ).last_hidden_state[0, -1:]
        assert_close(logits, target.lm_head(last)[0], rtol=0, atol=2e-4)
        tokens, hidden = [*tokens, int(logits.argmax())], torch.cat([hidden, last])
    assert len(found) >= 3


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_auto_takes_it_and_its_trees_are_exact(models, quantize):
    engine = tiny.core(models[0], quantize=quantize, device="cpu")
    assert engine.drafter_name == "mtp"
    assert_trees_are_exact(engine)
    first, again = (
        engine.generate(IDS[:70], speculate=3, seed=0, max_new_tokens=30, **FEW).stats for _ in range(2)
    )
    assert again.cached_prompt_tokens >= 48 and again.round_lengths == first.round_lengths


def test_a_damaged_layer_is_named_and_the_model_still_runs(models, tmp_path):
    damaged = tiny.variant(models[0], tmp_path / "model", lambda tensors: tensors.pop("mtp.norm.weight"))
    with pytest.warns(UserWarning, match=r"MTP layer of .* lacks the tensor norm\.weight"):
        assert Engine(damaged, device="cpu").drafter_name == "lookup"


def test_a_layer_in_a_file_of_its_own_drafts_and_its_loss_is_told(models, tmp_path, caplog):
    folder = tiny.with_separate_mtp(models[0], tmp_path / "export")
    assert Engine(folder, device="cpu").drafter_name == "mtp"
    (folder / "model_mtp.safetensors").unlink()
    assert Engine(folder, device="cpu").drafter_name != "mtp"
    assert "lacks model_mtp.safetensors" in caplog.text
