"""Gemma 4's published forms and its refusals. test_decoder.py has its maths."""

import json

import numpy as np
import pytest
import torch

from specfast import Engine, ModelError
from specfast.backends.reference.backend import ReferenceBackend
from tests import tiny
from tests.checkpoint.test_converted import FOLDER as CONVERTED
from tests.models.test_decoder import IDS, scores


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        name: tiny.save_model(tmp_path_factory.mktemp(name), tokenizer=None, **tiny.FAMILIES[name])
        for name in ("gemma4-e", "gemma4-moe")
    }


def test_the_older_keys_for_the_heads_of_global_layers(saved, tmp_path):
    older = tiny.variant(
        saved["gemma4-moe"], tmp_path / "older", global_head_dim=40, num_global_key_value_heads=1
    )
    config = json.loads((older / "config.json").read_text())
    del config["per_layer_config"]
    (older / "config.json").write_text(json.dumps(config))
    assert torch.equal(scores(older), scores(saved["gemma4-moe"]))


def test_other_modalities_and_the_unused_keys_of_shared_layers_are_left_out(saved, tmp_path):
    def publish(tensors):
        tensors["model.layers.2.self_attn.k_proj.weight"] = torch.ones(2, 2)
        tensors["model.layers.3.self_attn.k_norm.weight"] = torch.ones(2)
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for part in ("audio_tower", "vision_tower", "embed_audio", "embed_vision"):
            tensors[f"model.{part}.weight"] = torch.ones(2)

    model = saved["gemma4-e"]
    assert torch.equal(scores(tiny.variant(model, tmp_path / "published", publish)), scores(model))


def test_ollamas_file_has_its_encoders_within_and_a_name_of_its_own(tmp_path):
    from tests.checkpoint.ggufs import rewrite

    def rename(name):
        return name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")

    source = CONVERTED / "gemma4-moe.gguf"
    names = "a.blk.0.conv_dw", "v.patch_embd", "mm.a.input_projection", "model.vision_tower.std_bias"
    encoders = {f"{name}.weight": np.ones((2, 2, 2, 2), np.float32) for name in names}
    ollamas = rewrite(source, tmp_path / "sha256-0", extra=encoders, rename=rename)
    found, expected = (Engine(path, draft=None, device="cpu").score(IDS[:20]) for path in (ollamas, source))
    assert found == expected


def test_only_the_last_row_of_a_prompt_passes_the_layers_that_store_nothing(saved, monkeypatch):
    attend = ReferenceBackend.attend
    rows = []

    def counting(backend, qkv, cache, layer, batch, *more):
        rows.append(int(batch.count))
        attend(backend, qkv, cache, layer, batch, *more)

    monkeypatch.setattr(ReferenceBackend, "attend", counting)
    Engine(saved["gemma4-e"], draft=None, backend="reference").generate(IDS[:30], max_new_tokens=1)
    assert rows == [30, 1, 1, 1]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"final_logit_softcapping": 20.0}, "final_logit_softcapping = 20.0"),
        ({"use_bidirectional_attention": "all"}, "an encoder"),
        ({"num_kv_shared_layers": 3}, "no cache to share"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, "may only give a layer head_dim"),
        ({"per_layer_config": {"1": {"head_dim": 40}}}, "different heads"),
    ],
)
def test_refusals(saved, tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny.variant(saved["gemma4-e"], tmp_path / "model", **config))
