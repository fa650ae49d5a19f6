"""Picks a model's family by its config.json, and has that family describe the decoder."""

import re
from dataclasses import replace
from typing import Any

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.folder import SAFETENSORS_INDEX
from specfast.checkpoint.quantized.config import read_quantization
from specfast.errors import ModelError
from specfast.models.config import ModelConfig
from specfast.models.families import (
    experts,
    gemma,
    gemma4,
    gemma4_assistant,
    gpt2,
    gpt_oss,
    granite,
    llama,
    multimodal,
    olmo,
    qwen3_5,
)
from specfast.models.families.common import Family
from specfast.models.layers.moe import MoeConfig
from specfast.settings import SAMPLING_DEFAULTS

_MODULES = llama, experts, qwen3_5, multimodal, gemma, gemma4, gpt_oss, granite, olmo, gpt2
FAMILIES: dict[str, Family] = {family.model_type: family for module in _MODULES for family in module.FAMILIES}
GGUF_ARCHITECTURES = {model_type: family.gguf for model_type, family in FAMILIES.items() if family.gguf}
GGUF_ARCHITECTURES["gemma4_assistant"] = gemma4_assistant.GGUF
# For these, the whole model's values come before the text model's.
_OUTER = ("eos_token_id", "tie_word_embeddings")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def _unsupported(config: Fields, what: str) -> ModelError:
    *titles, last = dict.fromkeys(family.title for family in FAMILIES.values())
    return config.refuse(f"{what} is not supported; take a {', '.join(titles)} or {last} model")


def _generates_text(names: list[object]) -> bool:
    """As in transformers, model_type decides. A class's name only tells of a head for another task."""
    families = "|".join(FAMILIES).replace("_", "_?")
    pattern = rf"(FSDP)?({families})(Text)?(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)"
    return not any(names) or any(re.fullmatch(pattern, str(name), re.IGNORECASE) for name in names)


def _sampling(generation: Fields) -> dict[str, Any]:
    """Returns the settings of a generation config. As in transformers, they count only with do_sample."""
    if not generation.get("do_sample"):
        return {}
    settings = {name: generation.get(name) for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
    if settings.get("top_k") == -1:  # This is vLLM's way to turn it off.
        del settings["top_k"]
    return {"temperature": 1.0, **settings}


def read_config(files: ModelFiles) -> ModelConfig:
    config = Fields(files.json("config.json"), files.name)
    kind = str(config.get("model_type")).removesuffix("_text")
    if kind in gemma4_assistant.MODEL_TYPES:
        raise config.refuse(
            "it is a Gemma 4 assistant, which cannot write alone: set it as its model's draft"
        )
    if kind not in FAMILIES or not _generates_text(config.listed("architectures")):
        raise _unsupported(config, f"the architecture {config.get('architectures')} (model_type {kind!r})")
    # A multimodal checkpoint describes its text model in a section.
    section = config.section("text_config")
    text = {key: value for key, value in section.items() if value is not None or key not in config.values}
    outer = {key: config.get(key) for key in _OUTER if config.get(key)}
    config = Fields(config.values | text | outer, files.name)
    quantization = read_quantization(config, files)
    for key, neutral in FAMILIES[kind].neutral.items():
        if config.get(key, neutral) != neutral:
            raise config.refuse(f"{key} = {config.get(key)!r} in its config is not supported")
    generation = Fields(files.json("generation_config.json"), files.name)
    model = FAMILIES[kind].describe(config)
    if any(config.get(key) for key in _EXPERTS) and not model.of_kind(MoeConfig):
        raise _unsupported(config, f"a mixture of experts in a {kind} model")
    if model.is_recurrent:  # Only the index tells of an MTP layer in a file of its own.
        files.find(SAFETENSORS_INDEX)
    return replace(
        model,
        vocabulary=(files.adapter and files.adapter.vocabulary(model.names.embedding)) or model.vocabulary,
        start_tokens=config.token_ids("bos_token_id"),
        end_tokens=generation.token_ids("eos_token_id") or config.token_ids("eos_token_id"),
        suppressed_tokens=frozenset(
            token for token in generation.token_ids("suppress_tokens") if 0 <= token < model.vocabulary
        ),
        sampling=_sampling(generation),
        model_type=kind,
        dtype=str(config.get("dtype", config.get("torch_dtype"))),
        quantization=quantization,
    )
