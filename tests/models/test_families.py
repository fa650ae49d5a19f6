"""Each family's own spellings and defaults. test_decoder.py has their maths."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from specfast import Engine, ModelError
from specfast.checkpoint.files import ModelFiles
from specfast.models.families import FAMILIES, read_config
from tests import tiny
from tests.models.test_decoder import IDS, scores, transformers_scores


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return lambda family: tiny.save_model(
        tmp_path_factory.mktemp(family), tokenizer=None, **tiny.FAMILIES[family]
    )


def test_a_refusal_lists_every_family(tmp_path, target):
    with pytest.raises(ModelError) as refusal:
        Engine(tiny.variant(target, tmp_path / "model", model_type="mamba", architectures=None))
    listed = re.split(", | or ", str(refusal.value).partition("take a ")[2].removesuffix(" model"))
    assert {family.title.partition(" or ")[0] for family in FAMILIES.values()} <= set(listed)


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
        ("olmo2", {"sliding_window": 21}, "OLMo 3 is not supported"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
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
        return [getattr(layer.mixer, field) for layer in read(family, **more).layers]

    assert (each_layer("kv_heads", "mistral")[0], each_layer("window", "mistral")) == (8, [4096] * 30)
    assert (each_layer("head_dim", "qwen3")[0], each_layer("head_dim", "qwen2")[0]) == (128, 4)
    assert each_layer("window", "qwen2", use_sliding_window=True) == [None] * 28 + [4096] * 2
    assert each_layer("window", "llama", sliding_window=4096) == [None] * 30  # It holds the whole context.
    ropes = each_layer("rope", "smollm3")
    assert [index for index, rope in enumerate(ropes) if rope is None] == list(range(3, 30, 4))
    assert (each_layer("kv_heads", "smollm3")[0], read("smollm3").tied) == (4, True)
    assert float(ropes[0].frequencies[1]) == pytest.approx(2e6**-0.5)


@pytest.mark.parametrize("context", [80, 230])
def test_longrope_takes_its_long_factors_for_a_long_context(tmp_path, context):
    factors = {"short_factor": [1, 1.1, 1.5, 2], "long_factor": [1, 3, 5, 9]}
    more = {
        "rope_scaling": {"type": "longrope", **factors},
        "original_max_position_embeddings": 80,
        "hidden_size": 120,
    }
    model = tiny.save_model(tmp_path, tokenizer=None, **tiny.FAMILIES["phi3"], **more)
    engine = Engine(
        model, draft=None, dtype="float32", device="cpu", max_context=None if context == 80 else context
    )
    assert engine.max_context == context
    assert_close(
        torch.tensor(engine.score(IDS[:context])),
        transformers_scores(model, IDS[:context]),
        rtol=0,
        atol=2e-4,
    )


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("gemma3", "language_model.model."),
        ("qwen3.5-moe", "model.language_model."),
        ("qwen3.5", "model.language_model.language_model."),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, family, prefix):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors |= {
            name: torch.ones(2) for name in ("vision_tower.a", "multi_modal_projector.b", "model.visual.c")
        }

    model = tiny.save_model(tmp_path / "text", tokenizer=None, **(tiny.FAMILIES | tiny.RECURRENT)[family])
    text = json.loads((model / "config.json").read_text())
    whole = {
        "model_type": text["model_type"].removesuffix("_text"),
        "vision_config": {},
        "eos_token_id": [7, 8],
    }
    whole["architectures"] = [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")]
    nested = tiny.variant(model, tmp_path / "whole", nest)
    (nested / "config.json").write_text(json.dumps({**whole, "text_config": text}))
    (nested / "generation_config.json").unlink()
    assert torch.equal(scores(nested), scores(model)) and read_config(ModelFiles(nested)).end_tokens == {7, 8}


@pytest.mark.parametrize("family", ["mixtral", "qwen3.5-moe", "granite-moe"])
def test_experts_that_are_stored_stacked(tmp_path, family):
    model = tiny.save_model(tmp_path / "apart", tokenizer=None, **(tiny.FAMILIES | tiny.RECURRENT)[family])
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(
        tmp_path / "stacked", save_original_format=False
    )
    assert any(
        name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "stacked/model.safetensors")
    )
    assert torch.equal(scores(tmp_path / "stacked"), scores(model))


@pytest.mark.parametrize("width", [39, 78])
def test_stacks_that_are_transposed_although_one_is_square(tmp_path, width):
    def transpose(tensors):
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}

    shape = tiny.FAMILIES["qwen3-moe"] | {"moe_intermediate_size": width}
    model = tiny.save_model(tmp_path / "apart", tokenizer=None, **shape)
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(
        tmp_path / "stacked", save_original_format=False
    )
    assert torch.equal(
        scores(tiny.variant(tmp_path / "stacked", tmp_path / "turned", transpose)), scores(model)
    )


def test_a_text_model_of_another_kind_in_mistral_3_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}'
    )
    with pytest.raises(ModelError, match="its text model of the type 'mistral4'"):
        Engine(tmp_path)


def test_a_null_in_the_text_models_section_is_no_default(tmp_path):
    text = {**tiny.SHAPE, "max_position_embeddings": 9999, "model_type": "mistral", "sliding_window": None}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert read_config(ModelFiles(tmp_path)).layers[0].mixer.window is None


def test_gemmas_older_spelling_of_its_two_ropes(tmp_path):
    thetas = {
        "rope_theta": 500.0,
        "rope_local_base_freq": 70.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    model = tiny.save_model(tmp_path / "new", tokenizer=None, **tiny.FAMILIES["gemma3"], **thetas)
    old = tiny.variant(
        model, tmp_path / "old", rope_parameters=None, layer_types=None, sliding_window_pattern=2, **thetas
    )
    assert torch.equal(scores(old), scores(model))
