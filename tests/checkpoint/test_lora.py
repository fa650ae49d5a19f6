"""LoRA adapters. test_tools.py has those of PEFT itself."""

import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from specfast import Engine, ModelError
from specfast.backends.formats import BFLOAT16, INT4, INT8
from tests import tiny
from tests.checkpoint import exports
from tests.checkpoint.test_quantized import assert_as_wide
from tests.models.test_decoder import scores, transformers_model, transformers_scores


def formats(model, **options):
    layer = tiny.core(model, device="cpu", **options).target.decoder.weights.layers[0]
    return layer.mlp.down.format, layer.mlp.up.format


def test_an_adapter_alone_or_beside_its_base(target, tmp_path):
    adapter, wide = exports.lora(target, tmp_path)
    assert_as_wide(adapter, wide)
    assert (
        Engine(target, adapter=adapter).score("text")
        == Engine(adapter).score("text")
        != Engine(target).score("text")
    )
    assert Engine(target, draft=adapter).drafter_name == str(adapter)


def test_the_merged_weights_are_held_as_the_bases_are(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16, **exports.SHAPE)
    adapter, _ = exports.lora(base, tmp_path)
    assert formats(adapter) == (BFLOAT16, BFLOAT16) and formats(adapter, quantize="int4") == (INT4, INT4)
    export, wide = exports.export(
        tiny.save_model(tmp_path / "wide base", **exports.SHAPE), tmp_path / "awq", *exports.awq()
    )
    adapter, merged = exports.lora(wide, tmp_path / "qlora", base_model_name_or_path=str(export))
    assert_as_wide(adapter, merged)
    down, up = formats(adapter)
    assert down == INT8 and up.imported


def test_an_adapters_own_tokenizer_comes_first(target, tmp_path):
    adapter, _ = exports.lora(target, tmp_path)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "tuned"
    tokenizer.save_pretrained(adapter)
    assert Engine(adapter).tokenizer.chat_template == "tuned"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3' is not supported: merge it"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"some_new_variant": True}, "some_new_variant"),
        ({"r": 8}, "does not fit the model"),
        ({"use_dora": True}, "implies .*lora_magnitude_vector"),
        ({"rank_pattern": {"(": 1}}, "no regular expression"),
        (
            {"base_model_name_or_path": "/on/the/trainers/machine"},
            r"cannot be opened .* as its adapter \(--adapter\)",
        ),
        ({"base_model_name_or_path": None}, "does not say which model"),
    ],
)
def test_what_cannot_be_merged_is_named(target, tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(exports.lora(target, tmp_path, **config)[0])


def test_an_adapter_for_another_base_or_with_damaged_tensors(target, tmp_path):
    adapter, _ = exports.lora(target, tmp_path)
    for shape in ({"num_hidden_layers": 1}, {"hidden_size": 72}):
        with pytest.raises(ModelError, match="another base"):
            Engine(tiny.save_model(tmp_path / json.dumps(shape), **shape), adapter=adapter)
    with pytest.raises(ModelError, match=r"no adapter_config\.json"):
        Engine(target, adapter=target)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    for changed, cause in ((dict([*tensors.items()][1:]), "has lora_B, but"), ({}, "has no tensors")):
        save_file(changed, tmp_path / "changed")
        path.unlink(), (tmp_path / "changed").rename(path)
        with pytest.raises(ModelError, match=cause):
            Engine(adapter)


BOTH = ["q_proj", "down_proj"]  # The adapters of these tests have those.


@pytest.mark.parametrize(
    ("config", "missing"),
    [
        ({"target_modules": [*BOTH, "v_proj"]}, "layers.0.self_attn.v_proj, which target_modules"),
        ({"target_modules": r".*\.(q|down|up)_proj"}, "up_proj, which target_modules"),
        ({"target_modules": [*BOTH, "lm_head"]}, "lm_head, which target_modules"),
        (
            {"target_modules": BOTH, "modules_to_save": ["embed_tokens"]},
            "embed_tokens, which modules_to_save",
        ),
        ({"target_modules": BOTH, "modules_to_save": ["norm"]}, "model.norm, which modules_to_save"),
        ({"target_modules": "("}, "no regular expression"),
    ],
)
def test_an_adapter_that_lacks_what_its_config_names_is_refused(target, tmp_path, config, missing):
    with pytest.raises(ModelError, match=missing):
        Engine(exports.lora(target, tmp_path, **config)[0])


@pytest.mark.parametrize(
    ("config", "whole"),
    [
        ({}, False),
        ({"layers_to_transform": 0}, True),
        ({"layers_to_transform": [0, 1]}, False),
        ({"exclude_modules": r".*\.1\..*"}, True),
        ({"exclude_modules": ["1.self_attn.q_proj"]}, False),
    ],
)
def test_a_missing_layer_is_refused_unless_the_config_leaves_it_out(target, tmp_path, config, whole):
    adapter, _ = exports.lora(target, tmp_path, target_modules=[*BOTH, "not_in_this_family"], **config)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.1." not in name}
    path.unlink()
    save_file(kept, path)
    with nullcontext() if whole else pytest.raises(ModelError, match=r"no tensors for model\.layers\.1\."):
        assert Engine(adapter).score("text") != Engine(target).score("text")


def adapter_on_experts(folder, turned=False, width=37, parameters=("gate_up_proj", "down_proj"), **config):
    """Returns a Mixtral, an adapter in PEFT's layout for stacked experts, and the two merged."""
    base = tiny.save_model(folder / "base", **tiny.FAMILIES["mixtral"], intermediate_size=width)
    model, stored = transformers_model(base), {}
    for index, layer in enumerate(model.model.layers):
        for name, place in zip(parameters[::-1], ("", "base_layer."), strict=False):
            stack = getattr(layer.mlp.experts, name).data
            stack = stack.mT if turned else stack
            a, b = torch.randn(4, 2, stack.shape[2]) / 8, torch.randn(stack.shape[1], 2, 4) / 8
            stack += 3 * torch.einsum("ore,eri->eoi", b, a)
            module = f"base_model.model.model.layers.{index}.mlp.experts.{place}"
            stored |= {f"{module}lora_A.weight": a.flatten(0, 1), f"{module}lora_B.weight": b.flatten(1)}
    model.save_pretrained(folder / "merged")
    (adapter := folder / "adapter").mkdir()
    save_file(stored, adapter / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_parameters": parameters}
    (adapter / "adapter_config.json").write_text(json.dumps(usual | config))
    return base, adapter, folder / "merged"


@pytest.mark.parametrize("turned", [False, True])
def test_an_adapter_on_stacked_experts(tmp_path, turned):
    """Earlier releases of PEFT took a stack's channels for its columns. Here one stack is square."""
    base, adapter, merged = adapter_on_experts(tmp_path, turned, width=39)
    assert_close(
        scores(base, adapter=adapter, dtype="float32"), transformers_scores(merged), rtol=0, atol=2e-4
    )
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.1." not in name}
    path.unlink()
    save_file(kept, path)
    with pytest.raises(ModelError, match=r"no tensors for model\.layers\.1\.mlp\.experts"):
        Engine(base, adapter=adapter)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"r": 4}, "does not fit the model"),
        ({"target_parameters": ["down_proj"]}, "updates 2 parameters"),
        ({"width": 78, "parameters": ["down_proj"], "peft_version": "0.18.0"}, "are square"),
    ],
)
def test_an_unclear_adapter_on_experts_is_refused(tmp_path, options, cause):
    base, adapter, _ = adapter_on_experts(tmp_path, **options)
    with pytest.raises(ModelError, match=cause):
        Engine(base, adapter=adapter)
