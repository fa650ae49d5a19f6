"""Each family's own spellings and defaults. test_decoder.py has their maths."""

import json

import pytest
import torch

from specfast import Engine, ModelError
from specfast.checkpoint.fields import unsupported
from specfast.checkpoint.files import ModelFiles
from specfast.models.families import FAMILIES, read_config
from tests import tiny
from tests.models.test_decoder import scores


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return lambda family: tiny.save_model(
        tmp_path_factory.mktemp(family), tokenizer=None, **tiny.FAMILIES[family]
    )


def test_a_refusal_lists_every_family():
    listed = str(unsupported("model", "it")).lower().replace("-", "")
    assert [family for family in FAMILIES if family not in listed] == []


@pytest.mark.parametrize(
    ("family", "base"), [("gpt2", "transformer."), ("opt-350m", "model."), ("qwen3", "model.")]
)
def test_names_without_their_prefix_and_old_buffers(saved, tmp_path, family, base):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix(base)] = tensors.pop(name)
        if family == "gpt2":
            tensors |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.1.attn.masked_bias": torch.tensor(-1e4)}

    model = saved(family)
    assert torch.equal(scores(tiny.variant(model, tmp_path / "bare", strip)), scores(model))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": None},
    ],
)
def test_other_names_and_leftovers_change_nothing(saved, tmp_path, config):
    def add_tables(tensors):
        for name in ("model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached"):
            tensors[name] = torch.ones(10)

    model = saved("mistral")
    other = tiny.variant(model, tmp_path / "other", add_tables, **config)
    (other / "adapter_config.json").write_text("{}")
    (other / "model.gguf").write_text("GGUF")
    (other / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "gone.bin"}}')
    assert torch.equal(scores(other), scores(model))
    (other / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match="both full weights and a PEFT adapter"):
        Engine(other)


def test_a_tied_head_stands_in_for_the_embedding(saved, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.decoder.embed_tokens.weight")

    model = saved("opt")
    assert torch.equal(scores(tiny.variant(model, tmp_path / "head", rename)), scores(model))


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": [1, 2]}, "no_rope_layers"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window is off"),
        ("qwen3", {"num_hidden_layers": 2**30}, "num_hidden_layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"n_head": 4}, "66 does not divide into 4"),
        ("gpt2", {"n_inner": 100}, r"c_fc.weight has the shape \[66, 264\].*\[66, 100\]"),
        ("opt", {"max_position_embeddings": 400}, "embed_positions"),
        ("opt", {"architectures": ["OPTForQuestionAnswering"]}, "OPTForQuestionAnswering"),
        ("qwen2", {"use_sliding_window": False}, "use_sliding_window is off"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
    ],
)
def test_keys_that_change_the_maths(saved, tmp_path, family, config, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny.variant(saved(family), tmp_path / "model", **config))


def test_the_defaults_of_absent_keys(tmp_path):
    def read(family, **more):
        sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 9, "num_attention_heads": 16}
        config = {"model_type": family, "num_hidden_layers": 30, **sizes, **more}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_config(ModelFiles(tmp_path))

    def each_layer(field, family, **more):
        return [getattr(mixer, field) for mixer in read(family, **more).mixers]

    assert (read("mistral").kv_heads, each_layer("window", "mistral")) == (8, [4096] * 30)
    assert (read("qwen3").head_dim, read("qwen2").head_dim) == (128, 4)
    assert each_layer("window", "qwen2", use_sliding_window=True) == [None] * 28 + [4096] * 2
    assert each_layer("window", "llama", sliding_window=4096) == [None] * 30  # It holds the whole context.
    ropes = each_layer("rope", "smollm3")
    assert [index for index, rope in enumerate(ropes) if rope is None] == list(range(3, 30, 4))
    assert (read("smollm3").kv_heads, read("smollm3").tied) == (4, True)
    assert float(ropes[0].frequencies[1]) == pytest.approx(2e6**-0.5)
