"""Picks a model's family by its config.json, and has that family describe the decoder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from specfast.checkpoint.fields import Fields, unsupported
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.folder import SAFETENSORS_INDEX
from specfast.checkpoint.quantized import read_quantization
from specfast.models.config import ModelConfig
from specfast.models.families import experts, gemma, gpt2, llama, qwen3_5
from specfast.settings import SAMPLING_DEFAULTS

# Each model_type has the function that reads its config.
FAMILIES: Mapping[str, Callable[[Fields], ModelConfig]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "mistral": llama.mistral,
    "ministral": llama.mistral,  # transformers saves a Mistral with layer_types under this name.
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    "gemma3": gemma.gemma3,
    "mixtral": experts.mixtral,
    "qwen3_moe": experts.qwen3_moe,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "gpt2": gpt2.gpt2,
    "opt": gpt2.opt,
}
# These keys change the maths in a way that no family here has, unless they have these values.
_NEUTRAL = {
    "add_cross_attention": False,
    "attention_chunk_size": 0,
    "attn_output_gate": True,
    "attn_logit_softcapping": 0,
    "dual_chunk_attention_config": {},
    "final_logit_softcapping": 0,
    "is_causal": True,
    "logit_scale": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# For these, the whole model's values come before the text model's.
_OUTER = ("eos_token_id", "tie_word_embeddings")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def _generates_text(architectures: object) -> bool:
    """As in transformers, model_type decides. A class's name only tells of a head for another task."""
    names = architectures if isinstance(architectures, list) else [architectures]
    families = "|".join(FAMILIES).replace("_", "_?")
    pattern = rf"(FSDP)?({families})(Text)?(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)"
    return not architectures or any(re.fullmatch(pattern, str(name), re.IGNORECASE) for name in names)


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
    look = files.find if "gptq" in files.name.lower() else files.local
    # Early GPTQ checkpoints have only this file.
    if not config.get("quantization_config") and look("quantize_config.json"):
        config = config.with_defaults(
            quantization_config={"quant_method": "gptq", **files.json("quantize_config.json")}
        )
    kind, named = str(config.get("model_type")).removesuffix("_text"), config.get("architectures")
    # A multimodal checkpoint describes its text model in a section.
    text = {key: value for key, value in config.section("text_config").items() if value is not None}
    config = Fields(
        {**config.values, **text, **{key: config.get(key) for key in _OUTER if config.get(key)}}, files.name
    )
    if (read := FAMILIES.get(str(kind))) is None or not _generates_text(named):
        raise unsupported(files.name, f"the architecture {named} (model_type {kind!r})")
    quantization = read_quantization(config)
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise config.refuse(f"{key} = {config.get(key)!r} in its config is not supported")
    generation = Fields(files.json("generation_config.json"), files.name)
    model = read(config)
    if any(config.get(key) for key in _EXPERTS) and not any(layer.mlp.experts for layer in model.layers):
        raise unsupported(files.name, f"a mixture of experts in a {kind} model")
    if model.recurrences:  # Only the index tells of an MTP layer in a file of its own.
        files.find(SAFETENSORS_INDEX)
    return replace(
        model,
        vocabulary=(files.adapter and files.adapter.vocabulary(model.names.embedding)) or model.vocabulary,
        start_tokens=config.token_ids("bos_token_id"),
        end_tokens=generation.token_ids("eos_token_id") or config.token_ids("eos_token_id"),
        sampling=_sampling(generation),
        model_type=str(kind),
        dtype=str(config.get("dtype", config.get("torch_dtype"))),
        quantization=quantization,
    )
