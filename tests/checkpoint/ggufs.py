"""Converts a tiny model with the gguf package's writer, and saves a float32 model of the same values."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny

gguf = pytest.importorskip("gguf")

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4, "std": 0.06}
# The factors of each K type, by their places in a block.
_FACTORS = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q6_K": {208: 5e-5}, "Q2_K": {80: 5e-3, 82: 7e-3}}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_FUSED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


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
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name)}
    if architecture.startswith("qwen35"):
        keys |= {
            "block_count": config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0),
            "nextn_predict_layers": config.get("mtp_num_hidden_layers", 0),
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
            "attention.recurrent_layers": [each == "linear_attention" for each in config["layer_types"]],
            "rope.dimension_count": int(
                config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]
            ),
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
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        f"{architecture}.rope.freq_base": float(
            config["rope_parameters"].get("full_attention", config["rope_parameters"])["rope_theta"]
        ),
        **{f"tokenizer.ggml.{key}": value for key, value in own.items()},
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def _tiled(config, name, shape):
    """Returns the dimension in which a tensor has Qwen3.5's value heads, and the order that they get."""
    axis = int("out_proj" in name)
    if "linear_attn" not in name or "norm" in name:
        return 0, np.arange(shape[0])
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    each = np.split(np.arange(first, shape[axis]), heads)
    turns = [each[head % keys * (heads // keys) + head // keys] for head in range(heads)]
    return axis, np.concatenate([np.arange(first), *turns])


def _name(config, architecture, name):
    count, own = config["num_hidden_layers"], name.removeprefix("mtp.").removesuffix(".weight")
    if own in _MTP:
        return f"blk.{count}.nextn.{_MTP[own]}.weight"
    for old, new in (
        (r"mtp\.layers\.0", f"model.layers.{count}"),
        (r"language_model\.", ""),
        ("dt_bias", "dt_proj.bias"),
        (r"experts\.\d\.", "experts."),
        (r"block_sparse_moe\.experts", "feed_forward.experts"),
    ):
        name = re.sub(old, new, name)
    known = {spelling: member for member, spelling in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], count + 1)
    return names.get_name(name, (".weight", ".bias")) or names.get_name(
        name.removeprefix("model."), (".weight",)
    )


def _converted(config, architecture, name, data):
    if architecture in ("llama", "smollm3", "granite", "granitemoe") and (
        "q_proj" in name or "k_proj" in name
    ):
        return (
            data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        )
    if architecture.startswith(("gemma", "qwen35")) and "norm" in name and "linear_attn" not in name:
        return data + 1
    return (
        -np.exp(data)
        if "A_log" in name
        else data.squeeze()
        if re.search("conv1d|expert_gate", name)
        else data
    )


def _fuse(stored):
    for fused, parts in _FUSED.items():
        for name, type in [key for key in stored if f".{parts[0]}." in key[0]]:
            each = [stored.pop((name.replace(parts[0], part), type)) for part in parts]
            stored[name.replace(parts[0], fused), type] = list(map(np.concatenate, zip(*each, strict=True)))


def rewrite(source, path, metadata=None, extra=None, rename=lambda name: name):
    """Copies a file with other keys, of which None removes one, and with further tensors."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in (values | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer, extra)
    return path


def _finish(writer, extra):
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(model, path, kind, others=None, shards=1, metadata=None, extra=None, fuse=False):
    """`others` gives other kinds to the matrices with these words in their names."""
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    architecture = re.sub("_text|_", "", config["model_type"]).replace("mixtral", "llama")
    decoded, stored = {}, {}
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(tensors) // shards) if shards > 1 else 0
    )
    for key, value in (_metadata(config, architecture) | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        own = next((each for word, each in (others or {}).items() if word in name), kind)
        axis, order = _tiled(config, name, tensor.shape)
        is_matrix = tensor.ndim > 1 and not re.search(r"gate\.weight|router|conv1d", name)
        data, type = _encoded(tensor.numpy().take(order, axis), own if is_matrix else "F32")
        decoded[name] = torch.from_numpy(gguf.dequantize(data, type).take(order.argsort(), axis))
        if "input_linear" in name:  # Granite stacks each expert's gate and up projection.
            for part, half in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
                apart = name.replace("input_linear", f"experts.{part}_proj")
                stored[_name(config, architecture, apart), type] = list(half)
            continue
        key = _name(config, architecture, name), type
        stored.setdefault(key, []).append(_converted(config, architecture, name, data))
    if fuse:
        _fuse(stored)
    for (name, type), parts in stored.items():
        writer.add_tensor(name, np.stack(parts) if len(parts) > 1 else parts[0], raw_dtype=type)
    _finish(writer, extra)
    wide = tiny.variant(model, path.parent / f"wide-{path.stem}", lambda stored: stored.update(decoded))
    return writer.format_shard_names(path)[0], wide
