"""Files that the formats' own tools have written. `make test-slow` installs those."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.checkpoint import exports
from tests.checkpoint.test_quantized import assert_as_wide
from tests.models.test_decoder import scores, transformers_model, transformers_scores

pytestmark = pytest.mark.slow

ADAPTERS = {
    "rslora with patterns": (
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}},
    ),
    "dora with biases": ({"attention_bias": True}, {"use_dora": True, "bias": "all"}),
    "dora on a tied embedding": (
        {"tie_word_embeddings": True},
        {"use_dora": True, "target_modules": ["embed_tokens"]},
    ),
    "whole modules": ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
    "gpt2": (
        {"family": "gpt2"},
        {"fan_in_fan_out": True, "use_dora": True, "target_modules": ["c_attn"], "modules_to_save": ["c_fc"]},
    ),
    "added tokens": ({}, {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_of_peft(tmp_path, case):
    import peft

    shape, options = ADAPTERS[case]
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base", **shape))
    if case == "added tokens":
        model.resize_token_embeddings(280)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
    ).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter += torch.randn_like(parameter) / 8
    adapted.save_pretrained(tmp_path / "adapter")
    if (
        hasattr(head := model.lm_head, "weight")
        and model.config.tie_word_embeddings
        and case != "whole modules"
    ):
        head.weight = torch.nn.Parameter(head.weight.clone())  # Before the merge, the head is not adapted.
    model.config.tie_word_embeddings = False
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_as_wide(tmp_path / "adapter", tmp_path / "merged")


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ON_EXPERTS = {
    "qwen3-moe": {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    "mixtral": {"target_modules": ["w2", "gate"], "use_rslora": True},
    "gpt-oss": {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {"down_proj": 2}},
    "gemma4-moe": {"target_modules": [], "target_parameters": ["1.experts.gate_up_proj"]},
    "qwen3-vl-moe": {"target_modules": ["q_proj"], "target_parameters": STACKS},
}


@pytest.mark.parametrize("family", ON_EXPERTS)
def test_an_adapter_of_peft_on_experts(tmp_path, family):
    import peft

    base = tiny.save_model(tmp_path / "base", **(tiny.FAMILIES | tiny.MULTIMODAL)[family])
    adapted = peft.get_peft_model(transformers_model(base), peft.LoraConfig(r=4, **ON_EXPERTS[family])).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter += torch.randn_like(parameter) / 8
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = transformers_scores(tmp_path / "merged")
    assert not torch.allclose(expected, transformers_scores(base), atol=0.01)
    assert_close(scores(tmp_path / "adapter", dtype="float32"), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16"])
def test_floats_of_4_bits_from_compressed_tensors(tmp_path, scheme):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    source = tiny.save_model(tmp_path / "source", **exports.SHAPE)
    model, values = AutoModelForCausalLM.from_pretrained(source), {}
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            args, weight, overall = module.quantization_scheme.weights, module.weight.data, None
            if hasattr(module, "weight_global_scale"):
                module.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
            groups = weight.unflatten(1, (-1, args.group_size))
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, overall)
            module.weight_scale.data = scale
            values[f"{name}.weight"] = quantization.fake_quantize(
                weight, scale, zero, args, global_scale=overall
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "export")
    compressor.update_config(tmp_path / "export")
    wide = tiny.variant(source, tmp_path / "wide", lambda tensors: tensors.update(values))
    assert assert_as_wide(tmp_path / "export", wide).layers[0].mlp.up.format.scheme == "float4"


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_an_export_of_compressed_tensors(tmp_path, scheme):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    source = tiny.save_model(
        tmp_path / "source", **{**exports.SHAPE, "intermediate_size": 256, "num_key_value_heads": 4}
    )
    model, values = AutoModelForCausalLM.from_pretrained(source), {}
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            args, weight = module.quantization_scheme.weights, module.weight.data
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            tiles = weight.view(rows, len(weight) // rows, columns, -1)
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
            module.weight_scale.data = scale.view(module.weight_scale.shape)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.view(module.weight_scale.shape)
            values[f"{name}.weight"] = quantization.fake_quantize(
                weight, module.weight_scale.data, zero.view(module.weight_scale.shape), args
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "export")
    compressor.update_config(tmp_path / "export")
    weights = assert_as_wide(
        tmp_path / "export", tiny.variant(source, tmp_path / "wide", lambda tensors: tensors.update(values))
    )
    assert weights.layers[0].mlp.up.format.bits == (4 if "W4" in scheme else 8)
