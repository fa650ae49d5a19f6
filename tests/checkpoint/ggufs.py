"""Converts a tiny model with the gguf package's writer, and saves a float32 model of the same values."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests import tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4, "std": 0.06}
_FACTORS = {
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q6_K": {208: 5e-5},
    "Q2_K": {80: 5e-3, 82: 7e-3},
}  # by their places


def _encoded(values, kind):
    """The package cannot encode the K types, so their blocks are random but for their factors."""
    type = gguf.GGMLQuantizationType[kind]
    if kind not in _FACTORS:
        return gguf.quantize(values, type), type
    blocks = np.random.default_rng(0).integers(
        256, size=(len(values), values.shape[1] // 256, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8
    )
    for at, factor in _FACTORS[kind].items():
        blocks[..., at : at + 2].view(np.float16)[:] = factor * (0.5 + np.abs(values[:, ::256, None]) * 9)
    return blocks.reshape(len(values), -1), type


def _metadata(config, architecture):
    tokenizer = tiny.byte_tokenizer()
    padding = config["vocab_size"] - len(tokenizer)
    keys = {
        "num_hidden_layers": "block_count",
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
    }
    keys |= {
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "head_dim": "attention.key_length",
    }
    keys |= {
        "num_key_value_heads": "attention.head_count_kv",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    }
    keys |= {
        "num_local_experts": "expert_count",
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
    }
    keys |= {
        "moe_intermediate_size": "expert_feed_forward_length",
        "sliding_window": "attention.sliding_window",
    }
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        + [f"[PAD{n}]" for n in range(padding)],
        "token_type": [3] * 3 + [1] * (len(tokenizer) - 3) + [5] * padding,
        "merges": ["a ä"],
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "add_bos_token": True,
    }
    return {
        **{f"{architecture}.{key}": config[name] for name, key in keys.items() if config.get(name)},
        f"{architecture}.rope.freq_base": float(
            config["rope_parameters"].get("full_attention", config["rope_parameters"])["rope_theta"]
        ),
        **{f"tokenizer.ggml.{key}": value for key, value in own.items()},
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def convert(model, path, kind, others=None, shards=1, metadata=None, extra=None):
    """`others` gives other kinds to the matrices with these words in their names."""
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    architecture, decoded, stored = (
        {"mixtral": "llama"}.get(kind_of := config["model_type"], re.sub("_text|_", "", kind_of)),
        {},
        {},
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(tensors) // shards) if shards > 1 else 0
    )
    for key, value in (_metadata(config, architecture) | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        own = next((each for word, each in (others or {}).items() if word in name), kind)
        data, type = _encoded(
            tensor.numpy(), own if tensor.ndim == 2 and not name.endswith(".gate.weight") else "F32"
        )
        decoded[name] = torch.from_numpy(gguf.dequantize(data, type).copy())
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            data = (
                data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        data = data + 1 if architecture == "gemma3" and "norm" in name else data
        stacked = re.sub(
            r"block_sparse_moe\.experts", "feed_forward.experts", re.sub(r"experts\.\d\.", "experts.", name)
        )
        stored.setdefault(
            (
                names.get_name(stacked, (".weight", ".bias"))
                or names.get_name(stacked.removeprefix("model."), (".weight",)),
                type,
            ),
            [],
        ).append(data)
    for (name, type), parts in stored.items():
        writer.add_tensor(name, np.stack(parts) if "exps" in name else parts[0], raw_dtype=type)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    wide = tiny.variant(model, model.parent / f"wide-{path.stem}", lambda stored: stored.update(decoded))
    return writer.format_shard_names(path)[0], wide
