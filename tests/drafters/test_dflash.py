"""DFlash. Wrong wiring would only lower acceptance, so the logits are compared."""

import json

import pytest
import torch

from specfast import ModelError, SettingError, Tree
from specfast.drafters.kinds import dflash_config
from tests import tiny
from tests.drafters import eager_dflash
from tests.engine.test_exactness import SPECULATE, assert_exact

PROMPT = list(range(3, 110))  # longer than a pass
# Easy to guess.
FEW = {"logit_bias": dict.fromkeys([5, 6, 7], 50.0), "temperature": 30, "top_k": 3, "seed": 2}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def block(tmp_path_factory, target):
    return eager_dflash.save(tmp_path_factory.mktemp("block") / "model", target)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("speculate", [3, 20, "block", Tree(12)])
def test_logits_equal_the_eager_ones_round_after_round(tmp_path, deep, backend, speculate):
    folder = eager_dflash.save(tmp_path / "block", deep, layer_ids=(2, 0, 3), attention_bias=True)
    engine = tiny.core(deep, draft=folder, dtype="float32", device="cpu", backend=backend)
    chunks = eager_dflash.check(engine, folder, deep, PROMPT, 4, speculate=speculate, **FEW)
    assert sum(len(chunk.token_ids) - 1 for chunk in chunks) > 3


def test_a_context_from_accepted_side_branches(block, target):
    engine = tiny.core(target, draft=block, dtype="float32", device="cpu")
    chunks = eager_dflash.check(
        engine, block, target, PROMPT[:9], 10, speculate=Tree(39), **{**FEW, "temperature": 0}
    )
    assert max(len(chunk.token_ids) for chunk in chunks) > 2


@pytest.mark.parametrize(
    ("config", "sees"),
    [
        (SLIDING, lambda layer, behind: (behind >= 0) & (behind < 9) | (layer == 1)),
        ({**SLIDING, "is_causal": False}, lambda layer, behind: (behind < 9) | (layer == 1)),
        ({"section": {"causal": True}}, lambda layer, behind: behind >= 0),
        (
            {"sliding_window": 99, "section": {"use_swa": True, "swa_window_size": 7}},
            lambda layer, behind: behind < 7,
        ),
    ],
)
def test_windows_and_causality(tmp_path, target, config, sees):
    folder = eager_dflash.save(tmp_path / "block", target, **config)
    engine = tiny.core(target, draft=folder, dtype="float32", device="cpu")
    assert eager_dflash.check(engine, folder, target, PROMPT[:30], 2, sees, speculate=5)


@pytest.mark.parametrize(
    "config",
    [
        {"final_logit_softcapping": 30.0},
        {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [3, 1]},
    ],
    ids=["z-lab", "speculators"],
)
def test_gemma_4s_embedding_is_scaled_and_its_logits_capped_as_in_training(tmp_path, config):
    gemma = tiny.save_model(tmp_path / "gemma", **tiny.FAMILIES["gemma4-e"])
    folder = eager_dflash.save(tmp_path / "block", gemma, layer_ids=(2, 0), **config)
    engine = tiny.core(gemma, draft=folder, dtype="float32", device="cpu")
    assert eager_dflash.check(engine, folder, gemma, PROMPT[:30], 1, speculate=5)


def test_each_drafted_token_is_its_own_rows_best(block, target):
    engine = tiny.core(target, draft=block, dtype="float32", device="cpu")
    stream = engine.stream(PROMPT, speculate="block")
    text, _ = PROMPT + next(stream).token_ids, next(stream)
    expected = eager_dflash.logits(block, target, text, 5).argmax(1)
    assert torch.equal(engine.target.decoder.batch.drafts[0, 1:6], expected)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_output_is_plain_decodings(block, target, quantize):
    engine = tiny.core(target, draft=block, quantize=quantize, device="cpu")
    assert min(assert_exact(engine, speculate=[*SPECULATE, "block"], length=40)) > 0
    full = [9] * (engine.max_context - 3)
    for mode in ("block", 63, Tree(63), "auto"):
        assert engine.generate(full, speculate=mode).token_ids == engine.generate(full, speculate=0).token_ids


def test_a_stream_that_loses_its_pages_drafts_as_before(block, target):
    engine = tiny.core(target, draft=block, device="cpu", prefix_cache=False)
    settings = {"speculate": "block", "max_new_tokens": 30, "ignore_eos": True, **FEW}
    expected = engine.generate(PROMPT, **settings).stats.round_lengths
    for chunk in engine.stream(PROMPT, **settings):  # noqa: B007
        engine.score([8] * 318)
    assert chunk.result.stats.round_lengths == expected and tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize(
    ("own", "targets", "ids"), [(5, 36, [1, 9, 17, 25, 33]), (5, 34, [1, 8, 16, 24, 31]), (1, 9, [4])]
)
def test_the_default_target_layers(own, targets, ids):
    assert dflash_config.default_layers(own, targets) == ids


def test_newer_and_older_configs(tmp_path, target):
    folder = eager_dflash.save(
        tmp_path / "block", target, block_size=None, section={"block_size": 4, "mask_token_id": None}
    )
    engine = tiny.core(target, draft=folder, device="cpu")
    config = engine.speculator.config
    assert (config.size, config.mask_token) == (4, len(engine.tokenizer))


@pytest.mark.parametrize(
    ("config", "tensor", "cause"),
    [
        ({"architectures": ["DFlash2DraftModel"], "conv_group_size": 6}, None, "lacks the tensor"),
        ({"dflash_config": {"selector_rank": 4}}, None, "conv_group_size of 16 does not divide"),
        ({}, "layers.0.mlp_conv.weight", "does not account for: layers.0.mlp_conv.weight"),
        ({"architectures": ["OtherDFlashModel"]}, None, "is not DFlashDraftModel"),
        ({"dflash_config": {"projector_type": "domino"}}, None, "Domino drafters"),
        ({"speculators_model_type": "dflash"}, None, "aux_hidden_state_layer_ids must list"),
        ({"model_type": "muse_glimmer_assistant"}, None, "Muse Glimmer drafters"),
        ({"logit_scale": 0.5}, None, "logit_scale"),
        ({"final_logit_softcapping": 20.0}, None, "final_logit_softcapping = 20.0"),
        ({"is_neox_style": False}, None, "is_neox_style"),
        ({"dflash_config": {"something_new": 3}}, None, "something_new"),
        ({"hidden_size": 64}, None, "another target: its hidden_size is 64, not 78"),
        ({"num_target_layers": 3}, None, "another target: its num_target_layers"),
        ({"vocab_size": 300}, None, "another target: its vocab_size"),
        ({"dflash_config": {"mask_token_id": 267}}, None, "mask_token_id"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, None, "target_layer_ids"),
        ({"dflash_config": {"target_layer_ids": [0]}}, None, r"fc.weight has the shape \[78, 156\]"),
        ({"block_size": 1}, None, "block_size"),
        ({"block_size": 65}, None, "block_size"),
        ({"layer_types": ["linear_attention"] * 2}, None, "layer_types"),
    ],
)
def test_look_alikes_are_refused_by_name(tmp_path, target, block, config, tensor, cause):
    if config.get("dflash_config"):
        own = json.loads((block / "config.json").read_text())["dflash_config"]
        config = {"dflash_config": own | config["dflash_config"]}
    add = tensor and (lambda tensors: tensors.update({tensor: torch.ones(2, 2)}))
    with pytest.raises(ModelError, match=cause):
        tiny.core(target, draft=tiny.variant(block, tmp_path / "other", add, **config))


def test_a_mask_embedding_is_refused(tmp_path, target, block):
    (tiny.variant(block, tmp_path / "other") / "mask_embedding.pt").touch()
    with pytest.raises(ModelError, match="mask_embedding"):
        tiny.core(target, draft=tmp_path / "other")


def test_a_block_needs_a_block_drafter(engine):
    with pytest.raises(SettingError, match="needs a block drafter"):
        engine.generate("a", speculate="block")
