"""The forward pass against transformers'."""

import json
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

from specfast import Engine, SettingError, Tree
from specfast.models import families
from tests import tiny

IDS = random.Random(0).choices(range(267), k=230)  # several chunks and pages
SHORT = {"original_max_position_embeddings": 80, "factor": 4.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"rope_type": "yarn", **SHORT},
    "yarn, tuned": {
        "rope_type": "yarn",
        "beta_fast": 8,
        "beta_slow": 2,
        "truncate": False,
        "attention_factor": 1.3,
        **SHORT,
    },
    "yarn, mscale": {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.5, **SHORT},
}
MODELS = {
    "plain": {},
    "multi-head": {"num_key_value_heads": 6, "hidden_size": 72, "head_dim": None},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "sharded bfloat16": {"shard": "60KB", "dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16, "rms_norm_eps": 0.01},
    **{name: {"rope_parameters": {"rope_theta": 500.0, **rope}} for name, rope in ROPES.items()},
    **tiny.FAMILIES,
    **tiny.RECURRENT,
    **tiny.MULTIMODAL,
    "mistral3 with ministral3, tied": {
        **tiny.FAMILIES["ministral3"],
        **{"family": "mistral3", "model_type": "ministral3", "tie_word_embeddings": True},
    },
    "qwen3-next with a dense layer": {**tiny.RECURRENT["qwen3-next"], "mlp_only_layers": [1]},
    "qwen3-moe, renormalised": {**tiny.FAMILIES["qwen3-moe"], "norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3, tied and scaled": {
        **tiny.FAMILIES["gemma3"],
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 30,
        "rope_scaling": ROPES["linear"],
    },
    "gemma4, dense and tied, with biases": {
        **tiny.FAMILIES["gemma4-moe"],
        "enable_moe_block": False,
        "num_experts": None,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "rms_norm_eps": 0.1,
    },
    "gemma4-e, a large eps": {**tiny.FAMILIES["gemma4-e"], "rms_norm_eps": 0.1},
    "gemma4, unified": {
        "family": "gemma4_unified_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 21,
        "global_head_dim": 40,
    },
    "gpt-oss, clamped": {**tiny.FAMILIES["gpt-oss"], "std": 0.35},
    "qwen2, a window that is off": {"family": "qwen2", "sliding_window": 21, "max_window_layers": 0},
    "qwen3, biases and layer types": {
        **{"family": "qwen3", "attention_bias": True, "use_sliding_window": True, "sliding_window": 16},
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral without a window": {"family": "mistral", "sliding_window": None},
    "smollm3, listed layers that slide": {
        **{**tiny.FAMILIES["smollm3"], "num_hidden_layers": 3, "no_rope_layers": [0, 1, 0]},
        **{"use_sliding_window": True, "sliding_window": 16, "tie_word_embeddings": False},
    },
    "granite, tied with a large eps": {
        **tiny.FAMILIES["granite"],
        "tie_word_embeddings": True,
        "rms_norm_eps": 0.1,
    },
    "gpt2, unscaled": {"family": "gpt2", "scale_attn_weights": False},
    "gpt2, scaled by layer": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gpt2, untied": {
        "family": "gpt2",
        "tie_word_embeddings": False,
        "n_inner": 50,
        "layer_norm_epsilon": 0.01,
    },
    "opt, bare": {
        **{"family": "opt", "enable_bias": False, "layer_norm_elementwise_affine": False},
        "activation_function": "gelu_new",
    },
    "opt without a final norm": {"family": "opt", "_remove_final_layer_norm": True},
}


def transformers_model(folder):
    """Its usual way to run experts needs round widths."""
    auto = tiny.auto_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def transformers_scores(folder, ids=IDS):
    with torch.no_grad():
        logits = transformers_model(folder)(torch.tensor([ids])).logits
    return logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def scores(folder, **options):
    with Engine(folder, draft=None, device="cpu", **options) as engine:
        return torch.tensor(engine.score(IDS))


@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_transformers(tmp_path, name):
    expected = transformers_scores(tiny.save_model(tmp_path, tokenizer=None, **MODELS[name]))
    for backend in ("cpu", "reference"):
        assert_close(scores(tmp_path, dtype="float32", backend=backend), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_layers_may_differ_in_their_heads(tmp_path, monkeypatch, backend):
    """GPT-2's tensors fit any number of heads, so its second layer gets 11 of size 6 in place of 3 of 22."""

    def describe(config):
        model = families.gpt2.gpt2(config)
        first, second = (layer.mixer for layer in model.layers)
        return model.with_mixers([first, replace(second, heads=11, kv_heads=11, head_dim=6)])

    monkeypatch.setitem(families.FAMILIES, "gpt2", families.FAMILIES["gpt2"]._replace(describe=describe))
    model = transformers_model(tiny.save_model(tmp_path, tokenizer=None, family="gpt2"))
    vars(model.transformer.h[1].attn).update(num_heads=11, head_dim=6, scaling=6**-0.5)
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    assert_close(scores(tmp_path, dtype="float32", backend=backend), expected, rtol=0, atol=2e-4)
    with Engine(tmp_path, draft=tmp_path, device="cpu", dtype="float32", backend=backend) as engine:
        settings = {"max_new_tokens": 30, "ignore_eos": True}
        plain, drafted = (engine.generate(IDS[:9], speculate=mode, **settings) for mode in (0, Tree(9)))
    assert drafted.token_ids == plain.token_ids and drafted.stats.accepted


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_older_spelling_of_rope(tmp_path, target, name, key):
    new = tiny.variant(target, tmp_path / "new", rope_parameters={"rope_theta": 500.0, **ROPES[name]})
    scaling = {key if k == "rope_type" else k: value for k, value in ROPES[name].items()}
    old = tiny.variant(target, tmp_path / "old", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert torch.equal(scores(old), scores(new))
    assert not torch.equal(scores(old), scores(target))


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "default"}, "rope_theta": 500.0},
        {"rope_parameters": {**YARN, "rope_theta": 500.0}, "original_max_position_embeddings": 80},
        {"rope_scaling": {**YARN, **SHORT}},  # added by hand, beside the rope_parameters that were saved
    ],
)
def test_rope_is_read_wherever_transformers_reads_it(tmp_path, target, config):
    model = tiny.variant(target, tmp_path / "model", **config)
    assert_close(scores(model, dtype="float32"), transformers_scores(model), rtol=0, atol=2e-4)
    assert not torch.equal(scores(model), scores(target))


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaling_extends_the_context_that_may_be_asked_for(tmp_path, target, kind):
    scaling = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 64}
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=64, rope_scaling=scaling)
    assert Engine(model).max_context == 64
    found = scores(model, dtype="float32", max_context=256)
    assert_close(found, transformers_scores(model), rtol=0, atol=2e-4)
    with pytest.raises(SettingError, match="a context of 256"):
        Engine(model, max_context=257)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "float16"}, 0.02),
        ({"dtype": torch.bfloat16}, 0.1),
        ({"quantize": "int8"}, 0.1),
        ({"quantize": "int4"}, 0.8),
    ],
)
def test_narrower_formats_stay_close(target, backend, options, error):
    exact = scores(target, dtype="float32")
    assert exact.std() > 1.5  # what unrelated scores would differ by
    assert 0 < (scores(target, backend=backend, **options) - exact).abs().mean() < error


def test_end_tokens_come_from_the_generation_config_first(tmp_path, target, engine):
    tokens = engine.generate([5], max_new_tokens=9, ignore_eos=True).token_ids
    folder = tiny.variant(target, tmp_path / "model", eos_token_id=tokens[1])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [266, tokens[4]]}))
    assert Engine(folder, device="cpu").generate([5]).token_ids == tokens[:5]
    (folder / "generation_config.json").unlink()
    assert Engine(folder, device="cpu").generate([5]).token_ids == tokens[:2]
