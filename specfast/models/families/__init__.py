"""Picks a model's family by its config.json, and has that family describe the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from specfast.backends.formats import WeightFormat
from specfast.checkpoint import bitsandbytes
from specfast.checkpoint.fields import Fields, unsupported
from specfast.checkpoint.files import ModelFiles
from specfast.models.config import ModelConfig
from specfast.models.families import gpt2, llama

# Each model_type has the name of its architecture, and the function that reads its config.
FAMILIES: Mapping[str, tuple[str, Callable[[Fields], ModelConfig]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "qwen2": ("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": ("Qwen3ForCausalLM", llama.qwen3),
    "mistral": ("MistralForCausalLM", llama.mistral),
    "smollm3": ("SmolLM3ForCausalLM", llama.smollm3),
    "gpt2": ("GPT2LMHeadModel", gpt2.gpt2),
    "opt": ("OPTForCausalLM", gpt2.opt),
}
# These keys change the maths in a way that no family here has, unless they have these values.
_NEUTRAL = {
    "add_cross_attention": False,
    "attention_chunk_size": 0,
    "attn_logit_softcapping": 0,
    "dual_chunk_attention_config": {},
    "final_logit_softcapping": 0,
    "is_causal": True,
    "logit_scale": 1,
    "rope_interleaved": False,
    "use_mrope": False,
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def read_config(files: ModelFiles) -> ModelConfig:
    config = Fields(files.json("config.json"), files.name)
    kind, named = config.get("model_type"), config.get("architectures")
    if any(config.get(key) for key in _EXPERTS):
        raise unsupported(files.name, f"a mixture of experts ({named or kind})")
    architecture, read = FAMILIES.get(str(kind), (None, None))
    if read is None or named not in (None, [architecture]):
        raise unsupported(files.name, f"the architecture {named} (model_type {kind!r})")
    quantization = _quantization(config)
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise config.refuse(f"{key} = {config.get(key)!r} in its config is not supported")
    generation = Fields(files.json("generation_config.json"), files.name)
    return replace(
        read(config),
        start_tokens=config.token_ids("bos_token_id"),
        end_tokens=generation.token_ids("eos_token_id") or config.token_ids("eos_token_id"),
        dtype=str(config.get("dtype", config.get("torch_dtype"))),
        quantization=quantization,
    )


def _quantization(config: Fields) -> WeightFormat | None:
    if config.get("quantization"):
        raise unsupported(config.model, "MLX quantisation")
    if not (section := config.section("quantization_config")):
        return None
    method = section.get("quant_method", "bitsandbytes" if "load_in_4bit" in section else None)
    if method != "bitsandbytes":
        raise unsupported(config.model, f"quantisation with {method!r}")
    if not (section.get("load_in_4bit") or section.get("_load_in_4bit")):
        raise unsupported(config.model, "quantisation with bitsandbytes in 8 bits")
    return bitsandbytes.FORMAT
