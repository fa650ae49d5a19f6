"""Tiny random checkpoints, saved by transformers. No size in them fits a tile."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from specfast.backends import select
from specfast.engine.core import EngineCore
from specfast.engine.stepper import RETRY_WARNING
from specfast.settings import EngineArgs

try:
    from specfast._native import instruction_sets
except ImportError:  # a plain checkout, as `pytest -m gpu` takes; the CPU's own tests then fail
    INSTRUCTION_SETS = ["portable"]
else:
    INSTRUCTION_SETS = instruction_sets()

BOS, EOS = 1, 2
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker or 'assistant' }}]{% endif %}"
)
SHAPE = {
    "vocab_size": 267,
    "hidden_size": 78,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 320,
}
_LEARNED = {
    "vocab_size": 267,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 320,
}
_TOKENS = {"bos_token_id": BOS, "eos_token_id": EOS}
_SHAPES = {
    "gpt2": {**_LEARNED, "hidden_size": 66, **_TOKENS},
    "opt": {**_LEARNED, "hidden_size": 66, "ffn_dim": 139},
}
_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_RECURRENT = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3},
    **{
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    },
    **{"partial_rotary_factor": 0.4, **_TOKENS},
}
RECURRENT = {
    "qwen3.5": {"family": "qwen3_5_text", **_RECURRENT},
    "qwen3.5-moe": {
        "family": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 50,
        **_RECURRENT,
        **_EXPERTS,
    },
    "qwen3-next": {
        "family": "qwen3_next",
        "shared_expert_intermediate_size": 50,
        "norm_topk_prob": False,
        **_RECURRENT,
        **_EXPERTS,
    },
}
MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.3,
}
_GEMMA4 = {
    "family": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 21,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,
    **_TOKENS,
}
_MINISTRAL_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 500.0, "factor": 20.0, "original_max_position_embeddings": 16},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 3, 3]}}
MULTIMODAL = {  # The keys are those of the text model, which is wrapped with a vision encoder.
    "qwen2.5-vl": {"family": "qwen2_5_vl", "hidden_size": 120, **_MROPE, **_TOKENS},
    "qwen3-vl": {"family": "qwen3_vl", **_MROPE},
    "qwen3-vl-moe": {"family": "qwen3_vl_moe", **_MROPE, **_EXPERTS},
    "mistral3": {"family": "mistral3", "model_type": "mistral", "sliding_window": None},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "patch_size": 2}
_QWEN_VISION |= {"embed_dim": 8, "out_hidden_size": 8, "num_position_embeddings": 4}
_VISION = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN_VISION),
    "mistral3": {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8},
}
FAMILIES = {  # arguments of save_model
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "mistral": {"family": "mistral", "sliding_window": 21},
    "ministral3": {"family": "ministral3", "rope_parameters": _MINISTRAL_ROPE},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0, **_TOKENS},
    "phi3": {
        "family": "phi3",
        "partial_rotary_factor": 0.4,
        "sliding_window": 21,
        "pad_token_id": 0,
        **_TOKENS,
    },
    "gemma3": {
        "family": "gemma3_text",
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "hidden_size": 72,
        "tie_word_embeddings": False,
        **_TOKENS,
    },
    "gemma4-moe": {
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 37,
    },
    "gemma4-e": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": 2 * _GEMMA4["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 22,
        "vocab_size_per_layer_input": 267,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 37,
        "sliding_window": 21,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80},
        **_TOKENS,
    },
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "qwen3-moe": {"family": "qwen3_moe", "mlp_only_layers": [0], **_EXPERTS},
    "granite": {"family": "granite", **MULTIPLIERS},
    "granite-moe": {"family": "granitemoe", "num_local_experts": 5, **MULTIPLIERS},
    "olmo2": {"family": "olmo2", **_TOKENS},
    "gpt2": {"family": "gpt2"},
    "opt": {"family": "opt"},
    "opt-350m": {"family": "opt", "do_layer_norm_before": False, "word_embed_proj_dim": 38},
}


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def byte_tokenizer():
    """Works as Llama 3's does. A token is a byte, so CJK and emoji take several."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["aä"]  # "a" and a lead byte
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "ä")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _wrap(tokenizer)


def piece_tokenizer():
    """Works as Llama 2's does, with byte fallback and a mark for the space, dropped at the start."""
    tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrap(tokenizer)


def auto_class(config):
    return AutoModelForImageTextToText if config.model_type in _VISION else AutoModelForCausalLM


def save_model(
    folder,
    seed=0,
    tokenizer=byte_tokenizer,
    dtype=torch.float32,
    shard="1GB",
    family="llama",
    std=0.2,
    **config,
):
    torch.manual_seed(seed)
    config = copy.deepcopy({**_SHAPES.get(family, SHAPE), **config})  # transformers writes into the sections.
    if family in _VISION:
        tied = config.pop("tie_word_embeddings", False)
        config = {"text_config": config, "vision_config": dict(_VISION[family]), "tie_word_embeddings": tied}
    config = AutoConfig.for_model(family, **config)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if "layer_scalar" in name]
        for name, parameter in [*model.named_parameters(), *scalars]:
            plus_one = family.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
            gain = re.search(r"(norm|norm_.|ln_.)\.weight|scal(e|ar)$", name) and not plus_one
            parameter.normal_(-3 if "A_log" in name else 1 if gain else 0, std)  # A state is to last a while.
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        tokenizer().save_pretrained(folder)
    return folder


def variant(source, folder, tensors=None, **config):
    """Makes a copy with other config keys, whose dict of tensors the function `tensors` has changed."""
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))
    if tensors:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def save_with_mtp(folder, **shape):
    """Returns a checkpoint with an MTP layer, and that layer with its final norm as a model of its own."""
    layer = save_model(
        folder / "layer", seed=1, **(shape | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    )
    own = {
        f"mtp.{name.removeprefix('model.').removeprefix('language_model.')}": each
        for name, each in load_file(layer / "model.safetensors").items()
    }
    own = {name: each for name, each in own.items() if name.startswith(("mtp.layers", "mtp.norm"))}
    width = len(own["mtp.norm.weight"])
    own |= {f"mtp.pre_fc_norm_{part}.weight": torch.randn(width) / 4 for part in ("embedding", "hidden")}
    own["mtp.fc.weight"] = torch.randn(width, 2 * width) / 8
    plain = save_model(folder / "plain", **shape)
    return variant(
        plain, folder / "model", lambda tensors: tensors.update(own), mtp_num_hidden_layers=1
    ), layer


def with_separate_mtp(source, folder):
    """Makes a copy as compressed-tensors exports it, where only the index names the MTP layer's file."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    places = {name: "model_mtp.safetensors" if "mtp." in name else "model.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def pickled(source, folder, shards=1, **options):
    """Makes a copy whose weights are in pytorch_model.bin files."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    places = {name: f"pytorch_model{f'-{i % shards}' * (shards > 1)}.bin" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save(
            {name: tensors[name] for name in tensors if places[name] == file}, folder / file, **options
        )
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def blur(tensors):
    """Makes a draft model that is often right, and often not."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        tensors[name] = tensor + 0.012 * torch.randn(tensor.shape, generator=generator)


def resize(vocabulary):
    def change(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], 3 * tensors[name]])[:vocabulary].clone()

    return change


def core(model, **arguments):
    """Returns the engine behind the public class, whose target and speculator a test may look at."""
    return EngineCore(EngineArgs(model, **arguments))


def exact_backend():
    return select.make_backend("cpu", torch.device("cpu"), torch.float32, "", threads=1, cuda_graphs=False)


def pools(engine):
    own = getattr(engine.speculator, "pool", None)
    return [engine.target.pool, *filter(None, [own])]


def pages_in_use(engine):
    return sum(
        int(pool.held().sum()) + sum(len(each.held) for each in pool.side_pools) for pool in pools(engine)
    )


def assert_no_retry(stderr):
    """Does for another process what the fixture `retries` does for this one."""
    assert RETRY_WARNING.partition("%")[0] not in stderr, stderr


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def outcome(result):
    """Returns all that speculation must not change."""
    return result.token_ids, result.text, result.logprobs, result.finish_reason
