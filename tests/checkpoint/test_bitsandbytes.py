"""Checkpoints that bitsandbytes itself has quantised and transformers has saved."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from specfast import ModelError, Tree
from specfast.backends.formats import TABLE4
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.quantized.bitsandbytes import merge_quant_states
from specfast.checkpoint.shards import read_tensors
from tests import tiny
from tests.engine.test_exactness import assert_exact
from tests.models.test_decoder import IDS, scores, transformers_scores

EVEN = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
UP = "model.layers.1.mlp.up_proj.weight"
CASES = {
    "nf4, nested": (EVEN, {}),
    "fp4": (EVEN, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),
    "bytes labelled as floats": (EVEN, {"bnb_4bit_quant_storage": torch.bfloat16}),
    "a module left out": (
        {**EVEN, "family": "qwen2"},
        {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]},
    ),
    "a quantised head": (EVEN, {"llm_int8_skip_modules": []}),
    "gpt2": ({"family": "gpt2", "hidden_size": 64, "num_attention_heads": 2}, {}),
    "one of q, k and v left out": (EVEN, {"llm_int8_skip_modules": ["lm_head", "k_proj"]}),
    "widened: scales that straddle rows": ({}, {}),
}


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile for most of a minute
def quantised(folder, shape=EVEN, source=None, shard="1GB", **options):
    """Returns the 4-bit checkpoint, and a float32 one of the values that bitsandbytes reads from it."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    source = source or tiny.save_model(folder / "source", tokenizer=None, **shape)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, **options}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder / "4-bit", max_shard_size=shard)
    wide = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.weight.quant_state.dtype = torch.float32
            values = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            own = wide.get_submodule(name)
            own.weight.data = values if isinstance(own, torch.nn.Linear) else values.T.contiguous()
    wide.save_pretrained(folder / "wide")
    return folder / "4-bit", folder / "wide"


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return quantised(tmp_path_factory.mktemp("nested"))[0]


@pytest.mark.parametrize("name", CASES)
def test_the_stored_values_and_their_scores(tmp_path, name, caplog):
    shape, options = CASES[name]
    model, wide = quantised(tmp_path, shape, shard="50KB", **options)
    expected = load_file(wide / "model.safetensors")
    coded = {
        k: t for k, t in merge_quant_states("", read_tensors(ModelFiles(model))).items() if t.quant_state
    }
    assert len(coded) >= 8
    for key, tensor in coded.items():
        values = expected[key].T if name == "gpt2" else expected[key]
        assert torch.equal(tensor[:], values) and torch.equal(tensor[5:9], values[5:9])
    for backend in ("cpu", "reference"):
        assert_close(
            scores(model, dtype="float32", backend=backend), transformers_scores(wide), rtol=0, atol=2e-4
        )
    assert ("held in 32 bits" in caplog.text) == name.startswith("widened")


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_they_are_never_quantised_again(nested, quantize):
    engine = tiny.core(nested, draft=nested, quantize=quantize, device="cpu")
    for model in (engine.target, engine.speculator):
        for layer in model.decoder.weights.layers:
            assert {
                each.format for each in (layer.mixer.qkv, layer.mixer.out, layer.mlp.up, layer.mlp.down)
            } == {TABLE4}
    assert assert_exact(engine, IDS[:9], [4, Tree(20)], length=30)[0] > 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(UP + ".nested_absmax"), f"lacks the tensor {UP}.nested_absmax"),
        (lambda t: t.pop(UP + ".quant_state.bitsandbytes__nf4"), UP),
        (lambda t: t.update({UP: t[UP][1:].clone()}), "does not fit its quant_state"),
        (lambda t: t.update({UP + ".absmax": t[UP + ".absmax"].float()}), "absmax is F32"),
        (lambda t: t[UP + ".quant_state.bitsandbytes__nf4"].fill_(255), "is damaged"),
        *(
            (lambda t, s=state: t.update({UP + ".quant_state.bitsandbytes__nf4": as_bytes(s)}), cause)
            for state, cause in [
                ({"blocksize": 0}, "blocksize"),
                ({"blocksize": 64, "shape": [9]}, "shape"),
                ({"blocksize": 64, "shape": [9, 9], "quant_type": "int4"}, "'int4' is not supported"),
            ]
        ),
    ],
)
def test_damage_is_named(tmp_path, nested, change, cause):
    with pytest.raises(ModelError, match=cause):
        tiny.core(tiny.variant(nested, tmp_path / "model", change))


def as_bytes(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
