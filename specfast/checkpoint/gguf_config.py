"""Presents a GGUF file as the checkpoint that it was converted from: its config and its tensors' names."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf_tensors import stored_tensor
from specfast.checkpoint.tensors import StoredTensor
from specfast.errors import ModelError, one_line

_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
_GPT2_NAMES = {
    **{"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "blk": "h", "attn_norm": "ln_1"},
    **{
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
_LLAMA_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
}
_GPT2_KEYS = {
    **{"n_layer": "block_count", "n_positions": "context_length", "n_embd": "embedding_length"},
    **{
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
}
_SCALING |= {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "finetuned": "finetuned",
}
_ARCHITECTURES = "llama", "qwen2", "qwen3", "smollm3", "gpt2"
_INSTEAD = "try the model's original files, with quantize"
_PAIRED = "llama", "smollm3"  # Their queries and keys are stored with RoPE's pairs side by side.
# As in llama.cpp, these end an answer whatever the file lists.
_END_TOKENS = "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"


def check_architecture(model: str, architecture: object) -> None:
    if architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{model}: the GGUF architecture {architecture!r} is not supported, only"
            f" {', '.join(_ARCHITECTURES)}; {_INSTEAD}"
        )


def _read(path: Path) -> tuple[dict[str, Any], list[Any]]:
    """Returns a file's metadata, and the entries of its tensors."""
    import gguf

    class Reader(gguf.GGUFReader):
        def __setattr__(self, name: str, value: Any) -> None:
            # It slices the map for each token, and a plain array is sliced several times as fast.
            super().__setattr__(name, np.asarray(value) if name == "data" else value)

    try:
        reader = Reader(path)
        if reader.byte_order != "I":
            raise ValueError("it is big-endian")
        return {key: field.contents() for key, field in reader.fields.items()}, reader.tensors
    except MemoryError:
        raise
    except Exception as error:  # The reader raises whatever NumPy does.
        if "GGMLQuantizationType" in str(error):
            raise ModelError(
                f"{path} has a type unknown to the gguf package ({error}): take a file like Q4_K_M"
            ) from error
        raise ModelError(
            f"{path} is no GGUF file, or is truncated or damaged; get it again ({one_line(error)})"
        ) from error


class GgufFiles(ModelFiles):
    def __init__(self, name: str, shards: list[Path]) -> None:
        self.name, self.folder, self.cached = name, shards[0].parent, True
        (values, first), others = _read(shards[0]), [_read(path)[1] for path in shards[1:]]
        self.metadata = metadata = Fields(values, name)
        if metadata.get("general.type", "model") != "model":
            raise metadata.refuse(
                f"it is a GGUF {metadata.get('general.type')}: name a model, or a PEFT adapter"
            )
        if (count := metadata.size("split.count", 1, least=0) or 1) != len(shards):
            raise metadata.refuse(
                f"it is one of {count} shards: their names must end like -00001-of-{count:05}.gguf"
            )
        check_architecture(name, kind := metadata.get("general.architecture"))
        own = {
            key.removeprefix(f"{kind}."): value for key, value in values.items() if key.startswith(f"{kind}.")
        }
        self._own, self._kind = Fields(own, name), kind
        if own.get("expert_count"):
            raise metadata.refuse(f"a mixture of experts is not supported as GGUF; {_INSTEAD}")
        self._head_dim = self._own.size(
            "attention.key_length",
            self._own.size("embedding_length") // self._own.size("attention.head_count"),
        )
        self.tensors: dict[str, StoredTensor] = {}
        names = {"output": "lm_head", **(_GPT2_NAMES if kind == "gpt2" else _LLAMA_NAMES)}
        for path, entries in zip(shards, [first, *others], strict=True):
            for entry in entries:
                paired = kind in _PAIRED and re.search(r"\.attn_[qk]\.", entry.name)
                usual = ".".join(names.get(part, part) for part in entry.name.split("."))
                self.tensors[usual] = stored_tensor(path, entry, self._head_dim if paired else 1)
        if (embedding := self.tensors.get(f"{names['token_embd']}.weight")) is None:
            raise metadata.refuse("it has no token_embd.weight, so it is no whole model")
        self._config = self._make_config(embedding.shape[0])

    def _make_config(self, vocabulary: int) -> dict[str, Any]:
        own, tensors, metadata = self._own, self.tensors, self.metadata
        ends = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        ends += [index for index, token in enumerate(self.listed("tokens")) if token in _END_TOKENS]
        config = {
            name: own.get(key) for name, key in (_GPT2_KEYS if self._kind == "gpt2" else _LLAMA_KEYS).items()
        }
        return config | {
            "model_type": self._kind,
            "vocab_size": vocabulary,
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
            "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
            "head_dim": self._head_dim,
            "partial_rotary_factor": own.size("rope.dimension_count", self._head_dim) / self._head_dim,
            "rope_scaling": self._rope_scaling(),
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [token for token in ends if token is not None],
            "dtype": "float16"
            if all(each.dtype == "F16" for each in tensors.values() if len(each.shape) == 2)
            else "bfloat16",
        }

    def _rope_scaling(self) -> dict[str, Any]:
        stored = {
            key.removeprefix("rope.scaling."): value
            for key, value in self._own.values.items()
            if key.startswith("rope.scaling.")
        }
        for key in stored.keys() - _SCALING.keys():
            raise self._own.refuse(f"rope.scaling.{key} in its metadata is not supported")
        scaling = (
            {_SCALING[key]: value for key, value in stored.items()}
            if stored.get("type", "none") != "none"
            else {}
        )
        if self._own.get("rope.scale_linear", 1) != 1:
            scaling = {"rope_type": "linear", "factor": self._own.get("rope.scale_linear")}
        if divisors := self.tensors.pop(
            "rope_freqs.weight", None
        ):  # This is how Llama 3's scaling is stored.
            if scaling or divisors.shape != (self._head_dim // 2,):
                raise self._own.refuse("its rope_freqs do not fit its heads, or its other RoPE scaling")
            return {"rope_type": "gguf", "divisors": divisors[:].tolist()}
        return scaling

    def listed(self, name: str) -> list[Any]:
        """Returns one of the tokenizer's lists, or an empty one."""
        found = self.metadata.get(f"tokenizer.ggml.{name}", [])
        if not isinstance(found, list):
            raise self.metadata.refuse(f"tokenizer.ggml.{name} in its metadata must be a list")
        return found

    def json(self, name: str) -> dict[str, Any]:
        return self._config if name == "config.json" else {}

    def find(self, name: str) -> None:
        """Finds nothing, since the files beside a GGUF need not be its own."""

    local = find
