"""A config key that changes the maths is never ignored.

Each key of a family's config class in transformers gets other values, or is left out. As long as the weights
still fit, specfast must give transformers' scores for that config, or refuse it.
"""

import copy
import dataclasses
import json

import pytest
import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from specfast import Engine, ModelError
from specfast.checkpoint.files import ModelFiles
from specfast.models.families import FAMILIES, read_config
from tests import tiny
from tests.models.test_decoder import IDS, transformers_model

PROMPT = IDS[:30]  # This is longer than the models' windows.
MODELS = {
    "llama": {},
    "ministral": {"family": "ministral", "sliding_window": 21},
    "gemma4, unified": {"family": "gemma4_unified_text", "sliding_window": 21, "global_head_dim": 40},
    "qwen2-vl": {**tiny.MULTIMODAL["qwen2.5-vl"], "family": "qwen2_vl"},
    **{name: model for name, model in tiny.FAMILIES.items() if name != "opt-350m"},
    **tiny.RECURRENT,
    **tiny.MULTIMODAL,
}
ABSENT = object()
# The code that transformers' families share reads these keys, whether a config class lists them or not.
UNLISTED = {
    "is_causal": False,
    "per_layer_config": {"0": {"rms_norm_eps": 0.3}},
    "rope_theta": 30.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 8,
    "sliding_window": 9,
    "attention_chunk_size": 9,
}
WHEN_NULL = {"bool": True, "int": 2, "float": 2.0, "list[int]": [0], "str": "all"}


def other_values(key, value, annotation=""):
    """Yields the small changes first, so that a size is recognised before its huge default is tried."""
    if value is None and key in UNLISTED:
        yield UNLISTED[key]
    elif value is None:
        yield from (each for kind, each in WHEN_NULL.items() if kind in annotation.split(" | "))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value + 1, value // 2)
    elif isinstance(value, float):
        yield 0.3 if value < 0.01 else value / 20
    elif isinstance(value, str):
        yield from ("relu", "gelu") if "act" in key else ()
    elif isinstance(value, list):
        yield from (value[1:] + value[:1], value[:1] * len(value)) if value else ([0],)
    elif isinstance(value, dict):
        more = {"partial_rotary_factor": 1.0} if "rope_theta" in value else {}
        for inner, each in (more | value).items():
            changes = (0.5, ABSENT) if inner == "partial_rotary_factor" else other_values(inner, each)
            yield from (changed(value, inner, other) for other in changes)
    if value is not None:
        yield from (ABSENT, None)


def changed(config, key, value):
    return {name: each for name, each in {**config, key: value}.items() if each is not ABSENT}


def keys_of(config):
    """Returns each key's annotation. A tied head is no maths, but another checkpoint."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"tie_word_embeddings"}
    fields = (field for field in dataclasses.fields(config) if field.name not in inherited)
    own = {field.name: getattr(field.type, "__name__", str(field.type)) for field in fields}
    return dict.fromkeys(UNLISTED, "") | own


def transformers_scores(config, weights):
    """Returns None if transformers cannot run these weights under this config."""
    try:
        with no_init_weights():
            settings = AutoConfig.for_model(**copy.deepcopy(config))
            model = tiny.auto_class(settings).from_config(settings, experts_implementation="eager").eval()
        model.load_state_dict(weights)
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT]), use_cache=False).logits
    except Exception:  # Its validation, its layers and PyTorch each raise their own.
        return None
    return logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


def own_scores(folder):
    with Engine(folder, draft=None, device="cpu", dtype="float32", max_batch=1) as engine:
        return torch.tensor(engine.score(PROMPT))


def test_every_family_is_tried():
    tried = {model.get("family", "llama").removesuffix("_text") for model in MODELS.values()}
    assert tried == FAMILIES.keys()


@pytest.mark.parametrize("name", [name if name == "qwen3-moe" else tiny.slow(name) for name in MODELS])
def test_a_changed_key_is_followed_or_refused(tmp_path, name):
    folder = tiny.save_model(tmp_path, tokenizer=None, **MODELS[name])
    original = transformers_model(folder)
    weights = original.state_dict()
    whole = json.loads((folder / "config.json").read_text())
    text = whole.get("text_config", whole)
    rope = text.get("rope_parameters", {})
    usual = transformers_scores(whole, weights)
    described = repr(read_config(ModelFiles(folder)).layers)
    assert torch.allclose(own_scores(folder), usual, rtol=0, atol=2e-4)
    wrong = []
    effective = 0
    for key, annotation in keys_of(original.config.get_text_config()).items():
        for value in other_values(key, text.get(key), annotation):
            config = changed(text, key, value)
            if key == "rope_scaling" and "rope_theta" in rope:
                config[key] = (
                    rope | value
                )  # transformers would forget the base, which specfast keeps on purpose.
            config = config if text is whole else {**whole, "text_config": config}
            expected = transformers_scores(config, weights)
            if expected is None and type(text.get(key)) is int:
                break  # It is a size of the weights.
            if expected is None:
                continue
            (folder / "config.json").write_text(json.dumps(config))
            is_effective = not torch.equal(expected, usual)
            effective += is_effective
            try:
                if not is_effective and repr(read_config(ModelFiles(folder)).layers) == described:
                    continue
                if not torch.allclose(own_scores(folder), expected, rtol=0, atol=2e-4):
                    wrong.append((key, "absent" if value is ABSENT else value, is_effective))
            except ModelError:
                pass
    assert effective >= 2
    assert not wrong, "\n".join(map(str, wrong))
