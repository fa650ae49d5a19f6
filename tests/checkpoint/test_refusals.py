"""Checkpoints that must be refused, by name, and odd ones that must load."""

import json
import math

import pytest
import torch

from specfast import Engine, ModelError
from tests import tiny

UP = "model.layers.1.mlp.up_proj.weight"


COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {}}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"model_type": "qwen4_text", "architectures": ["Qwen4ForCausalLM"]},
            "Qwen4ForCausalLM.*not supported",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE of kind 'dynamic'"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": 2}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq in 3 bits"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "marlin"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported: take the model's"),
        ({"quantization_config": {**COMPRESSED, "format": "mxfp8-quantized"}}, "mxfp8"),
        ({"quantization_config": {**COMPRESSED, "format": "nvfp4-pack-quantized"}}, "in groups of None"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({"quantization_config": {**COMPRESSED, "transform_config": {"a": 1}}}, "transforms"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "in 8 bits"),
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"num_experts": 8}, "mixture of experts"),
        ({"model_type": ["llama"]}, "not supported"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "does not account for: model.layers.1"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"head_dim": 10**11}, "head_dim"),
        ({"rope_parameters": {"rope_theta": 10**400}}, "rope_theta"),
        ({"head_dim": 21}, "even head_dim"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"vocab_size": 300}, r"embed_tokens.weight has the shape \[267, 78\].*\[300, 78\]"),
    ],
)
def test_configs(tmp_path, target, config, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny.variant(target, tmp_path / "model", **config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(UP), f"lacks the tensor {UP}"),
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), f"{UP} has the shape"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} is stored as I8"),
        (lambda t: t.update({"model.layers.0.self_attn.q_norm.weight": torch.ones(20)}), "q_norm"),
    ],
)
def test_tensors(tmp_path, target, change, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny.variant(target, tmp_path / "model", change))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("kept", [0, 5, -10])
def test_truncated_files(tmp_path, target, name, kept):
    path = tiny.variant(target, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=name.removesuffix(".json")):
        Engine(path.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_missing_files(tmp_path, target, name):
    (tiny.variant(target, tmp_path / "model") / name).unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        Engine(tmp_path / "model")


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "{}/x.safetensors", 7]
)
def test_an_index_cannot_name_files_outside(tmp_path, target, shard):
    folder = tiny.variant(target, tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "x.safetensors")
    index = {"weight_map": {UP: shard.format(tmp_path) if isinstance(shard, str) else shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="outside the checkpoint"):
        Engine(folder)


def test_remote_code_is_never_run(tmp_path, target):
    classes = {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M", "AutoTokenizer": ["own.T", "own.T"]}
    folder = tiny.variant(target, tmp_path / "model", auto_map=classes)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "auto_map": classes}))
    assert Engine(folder).generate("a", max_new_tokens=1).token_ids
    assert not (tmp_path / "ran").exists()


def test_stored_frequencies_and_mixed_dtypes_load_without_loss(tmp_path, target):
    def rounded(dtype):
        return lambda t: t.update(
            {UP: t[UP].bfloat16().to(dtype), "model.rotary_emb.inv_freq": torch.ones(10)}
        )

    mixed, wide = (
        tiny.variant(target, tmp_path / str(d), rounded(d)) for d in (torch.bfloat16, torch.float32)
    )
    assert Engine(mixed, device="cpu").score("hello") == Engine(wide, device="cpu").score("hello")


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_nan_in_the_target_is_an_error(tmp_path, target, quantize):
    folder = tiny.variant(target, tmp_path / "model", lambda t: t[UP][3, 3].fill_(math.nan))
    engine = tiny.core(folder, quantize=quantize)
    for call in (engine.generate, engine.score):
        with pytest.raises(ModelError, match="NaN"):
            call("hello")
    assert tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize(("larger", "smaller"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_a_value_beyond_the_float16_cache_is_an_error_that_float32_cures(
    target, tmp_path, larger, smaller, quantize
):
    def rescale(tensors):  # In float32 this is the same function, bit for bit.
        tensors[f"model.layers.0.self_attn.{larger}.weight"] *= 2**16
        tensors[f"model.layers.0.self_attn.{smaller}.weight"] /= 2**16

    model = tiny.variant(target, tmp_path / "rescaled", rescale)
    engine = Engine(model, quantize=quantize, device="cpu")
    for use in (engine.generate, engine.score):
        with pytest.raises(ModelError, match=r"overflow float16.*float32"):
            use("some text")
    if quantize is None:
        cured, original = (Engine(each, dtype="float32", device="cpu") for each in (model, target))
        assert cured.score("some text") == original.score("some text")


def test_a_model_with_only_mistrals_tokenizer_takes_token_ids(tmp_path, target, caplog):
    folder = tiny.variant(target, tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    assert Engine(folder).generate([5, 6], max_new_tokens=1).token_ids
    assert "tekken.json, so it takes token ids only" in caplog.text
