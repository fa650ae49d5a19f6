"""The size of a quantised model, as its config tells it before the download."""

import pytest
import torch

from specfast.backends.formats import INT4
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.quantized.patterns import ModulePatterns
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.families import read_config
from tests import tiny
from tests.checkpoint import exports
from tests.checkpoint.test_converted import MODELOPT

SHAPE = exports.SHAPE | {"dtype": torch.bfloat16, "tokenizer": None}


def assert_estimate_is_close(model, quantize=None):
    """An estimate above the real size would refuse a model that fits."""
    files = ModelFiles(model)
    estimate = ModelSpec.estimate("", Shard(read_config(files)), quantize)
    backend = tiny.exact_backend()
    real = estimate.found_in(files, quantize).weight_bytes(backend)
    assert 0.9 * real < estimate.weight_bytes(backend) <= real


@pytest.mark.parametrize("quantize", [None, INT4])
@pytest.mark.parametrize(
    ("kind", "key", "attention"),
    [
        (exports.nvfp4(), "ignore", [f"model.language_model.layers.{n}.self_attn*" for n in range(2)]),
        (exports.fp8(), "modules_to_not_convert", ["model.layers.*.self_attn", "model.layers.0.mlp.gate"]),
        (exports.mxfp4(), "ignore", ["re:.*self_attn", "re:(", "re:(?!.*language_model)", "model.layers.0"]),
    ],
)
def test_modules_that_were_left_alone(tmp_path, kind, key, attention, quantize):
    config, write = kind
    source = tiny.save_model(tmp_path / "source", **SHAPE)
    model, _ = exports.export(source, tmp_path, config | {key: [*attention, "lm_head"]}, write, "self_attn")
    assert_estimate_is_close(model, quantize)


@pytest.mark.parametrize("name", ["qwen3.5-moe-mixed", "gpt-oss-nvfp4"])
def test_the_lists_that_modelopt_writes(name):
    assert_estimate_is_close(MODELOPT / name)


def test_a_model_of_which_only_the_cache_is_quantised(tmp_path):
    model = tiny.save_model(tmp_path, **SHAPE)
    (model / "hf_quant_config.json").write_text('{"quantization": {"kv_cache_quant_algo": "FP8"}}')
    assert_estimate_is_close(model)
    assert_estimate_is_close(model, INT4)


def test_a_pattern_names_whole_modules():
    patterns = ModulePatterns(("gate", "model.layers.1", "model.vision_tower*"))
    assert "layers.0.mlp.gate" in patterns and "layers.1.mlp.up_proj" in patterns
    assert "layers.0.mlp.gate_proj" not in patterns and "layers.10.mlp.up_proj" not in patterns
