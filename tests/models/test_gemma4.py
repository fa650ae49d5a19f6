"""Gemma 4's published forms and its refusals. test_decoder.py has its maths."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from specfast import Engine, ModelError
from specfast.backends.reference.backend import ReferenceBackend
from specfast.models.opening import open_model
from specfast.text.tokenizer_files import load_tokenizer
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


def test_ollamas_tokenizer_has_its_own_merges_whatever_its_kind_and_its_scores_say(tmp_path):
    from tests.checkpoint.ggufs import rewrite

    tokens = [*tiny.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(255)), "a", "b", "c", "ab", "bc"]
    own = {
        "model": "llama",
        "pre": "gemma4",
        "tokens": tokens,
        "merges": ["a b", "b c"],
        "add_bos_token": False,
    }
    own |= {"scores": [float(index) for index in range(len(tokens))], "token_type": [3] * 3 + [1] * 260}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tokenizer = load_tokenizer(
        open_model(rewrite(CONVERTED / "gemma4-e.gguf", tmp_path / "m.gguf", metadata))
    )
    assert [tokens[token] for token in tokenizer.encode("abc")] == ["<s>", "ab", "c"]


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_token_that_the_checkpoint_suppresses_is_written_only_by_a_bias(saved, tmp_path, kind):
    def first_token(model, **settings):
        return (
            Engine(model, draft=None, device="cpu").generate([5, 6], max_new_tokens=1, **settings).token_ids
        )

    source = CONVERTED / "gemma4-e.gguf" if kind == "gguf" else saved["gemma4-e"]
    best = first_token(source)
    if kind == "gguf":
        from tests.checkpoint.ggufs import rewrite

        model = rewrite(source, tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": best})
    else:
        model = tiny.variant(source, tmp_path / "model")
        (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*best, 258882]}))
    assert first_token(model) != best == first_token(model, logit_bias={best[0]: 1})


def test_an_adapter_may_also_train_the_encoders_and_the_unused_keys(saved, tmp_path):
    def adapter(name, *modules):
        (folder := tmp_path / name).mkdir()
        config = {"peft_type": "LORA", "r": 2, "target_modules": ".*0.self_attn.q_proj"}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        parts = {"lora_A": (2, 78), "lora_B": (120, 2)}
        tensors = {
            f"base_model.model.model.{module}.{part}.weight": torch.full(shape, 0.1)
            for module in ("language_model.layers.0.self_attn.q_proj", *modules)
            for part, shape in parts.items()
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    others = (
        "audio_tower.output_proj",
        "embed_vision.embedding_projection",
        "language_model.layers.2.self_attn.k_proj",
    )
    whole, text, none = (
        Engine(saved["gemma4-e"], adapter=each, draft=None, device="cpu").score(IDS[:9])
        for each in (adapter("whole", *others), adapter("text"), None)
    )
    assert whole == text != none


def attended_rows(monkeypatch):
    """Returns a list that gets the number of rows of each attention on the reference back end."""
    attend = ReferenceBackend.attend
    rows = []

    def counting(backend, qkv, cache, layer, batch, *more):
        rows.append(int(batch.count))
        attend(backend, qkv, cache, layer, batch, *more)

    monkeypatch.setattr(ReferenceBackend, "attend", counting)
    return rows


def test_only_the_last_row_of_a_prompt_passes_the_layers_that_store_nothing(saved, monkeypatch):
    rows = attended_rows(monkeypatch)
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
