"""DFlash block drafters (arXiv 2602.06036): their config and tensors, and the look-alikes to refuse."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from specfast.backends.base import Backend, Format, Norm, Weight
from specfast.backends.state import NODES
from specfast.models.checkpoint import Stacked, Stored, check_tensors, read_headers
from specfast.models.config import Config
from specfast.models.decoder import Weights
from specfast.models.families import rotary, sliding_layers
from specfast.models.fields import Fields
from specfast.models.files import ModelFiles
from specfast.models.packing import Matrix, pack_weights, weight_bytes
from specfast.models.shard import Shard
from specfast.models.weights import Reader, layer_shapes
from specfast.settings import is_integer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_KEYS = {"block_size", "mask_token_id", "target_layer_ids", "causal", "use_swa", "swa_window_size"}
# Most of these would run without an error, and only be wrong more often. A sign is part of the
# architecture's or model type's name, a config key, or part of a tensor's name.
_VARIANTS = {
    "DFlash2": ("DFlash2", "conv_kernel_size", "selector_rank", "candidate_selector.", "_conv."),
    "DSpark": ("DSpark", "dspark", "markov_rank", "markov_head.", "confidence_head."),
    "Domino": ("Domino", "domino", "shift_label", "prefix_gru.", "embed_proj."),
    "speculators": ("speculators_model_type", "transformer_layer_config"),
    "Muse Glimmer": ("muse_glimmer", "encoder.fc."),
}
_PLAIN = {  # keys that change the maths, and the values at which they do not
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "final_logit_softcapping": 0,
    "is_neox_style": True,
    "logit_scale": 1,
    "output_multiplier": 1,
    "quantization_config": {},
    "sample_from_anchor": False,
}


@dataclass(frozen=True)
class BlockConfig:
    decoder: Config
    size: int  # the anchor included
    mask_token: int
    taps: list[int]  # the target's hidden states that it reads, numbered as a Tap gets them
    causal: list[bool]  # for each layer


@dataclass(frozen=True)
class ContextWeights:
    """From the target's hidden states to the drafter's keys and values."""

    features: list[Weight]  # one for each tap; their products add up
    norm: Norm
    keys_and_values: list[Weight]  # for each layer


def _variant(names: list[str]) -> str | None:
    return next((v for v, signs in _VARIANTS.items() if any(s in n for s in signs for n in names)), None)


def _names(config: Fields) -> list[str]:
    values = {**config.values, **config.section("dflash_config")}
    named = [str(values.get(key)) for key in ("architectures", "model_type", "projector_type")]
    return named + [key for key, value in values.items() if value is not None]


def _refuse_variants(config: Fields, names: list[str]) -> None:
    if variant := _variant(names):
        raise config.refuse(f"{variant} drafters are not supported: take a plain DFlashDraftModel")


def looks_like_one(files: ModelFiles) -> bool:
    names = _names(Fields(files.json("config.json"), files.name))
    return bool(_variant(names)) or any("dflash" in name.lower() for name in names)


def read_config(files: ModelFiles, target: Config, tokenizer: "Tokenizer | None") -> BlockConfig:
    config = Fields(files.json("config.json"), files.name)
    section = config.section("dflash_config")
    both = Fields({**config.values, **section}, files.name)
    _refuse_variants(config, _names(config))
    if config.get("architectures") != ["DFlashDraftModel"]:
        raise config.refuse(f"the architecture {config.get('architectures')} is not DFlashDraftModel")
    unknown = [key for key, value in section.items() if value and key not in {*_KEYS, *_PLAIN}]
    for key in unknown + [key for key, plain in _PLAIN.items() if both.get(key, plain) != plain]:
        raise config.refuse(f"{key} in its config is not part of plain DFlash, and is not supported")
    if files.find("mask_embedding.pt"):
        raise config.refuse("a mask_embedding.pt is not part of plain DFlash, and is not supported")

    decoder = rotary(config, head_dim=128)
    for key, own in (
        ("hidden_size", target.hidden),
        ("num_target_layers", target.layers),
        ("vocab_size", target.vocabulary),
    ):
        if config.size(key) != own:
            raise config.refuse(f"it was made for another target: its {key} is {config.size(key)}, not {own}")
    if target.projected:
        raise config.refuse("it cannot share the embedding of a target that projects its own")
    size = both.size("block_size", most=NODES)
    if size == 1:
        raise config.refuse("a block_size of 1 leaves nothing to draft")
    windows, causal = _attention(both, decoder.layers, size)
    return BlockConfig(
        replace(decoder, head_norm=True, windows=windows),
        size,
        _mask_token(both, target, tokenizer),
        [layer + 1 for layer in _target_layers(both, decoder.layers, target.layers)],
        causal,
    )


def _attention(config: Fields, layers: int, size: int) -> tuple[dict[int, int], list[bool]]:
    """A sliding layer is causal and any other is not, unless the config says so for all."""
    sliding = sliding_layers(config, [False] * layers)
    causal = [config.flag("is_causal", config.flag("causal", typed)) for typed in sliding]
    windows = {}
    for layer in range(layers):
        if sliding[layer] or config.flag("use_swa"):
            window = config.size("swa_window_size" if config.get("swa_window_size") else "sliding_window")
            if not causal[layer] and window < size - 1:
                raise config.refuse(
                    f"a non-causal window of {window} within a block of {size} is not supported"
                )
            windows[layer] = window + (not causal[layer])  # a non-causal one counts to either side
    return windows, causal


def _target_layers(config: Fields, own: int, targets: int) -> list[int]:
    spread = [round(1 + i * (targets - 4) / (own - 1)) for i in range(own)] if own > 1 else [targets // 2]
    ids = config.get("target_layer_ids", spread)
    if not isinstance(ids, list) or not ids or not all(is_integer(i) and 0 <= i < targets for i in ids):
        raise config.refuse(f"target_layer_ids must list layers from 0 to {targets - 1}, not {ids!r}")
    return ids


def _mask_token(config: Fields, target: Config, tokenizer: "Tokenizer | None") -> int:
    """The earliest drafters name none, and add one to the tokenizer."""
    token = config.get("mask_token_id")
    if token is None and tokenizer is not None:
        token = tokenizer.get_added_vocab().get("<|MASK|>", len(tokenizer))
    if not is_integer(token) or not 0 <= token < target.vocabulary:
        raise config.refuse(f"mask_token_id must be an id from 0 to {target.vocabulary - 1}, not {token!r}")
    return int(token)


def tensor_shapes(config: BlockConfig) -> dict[str, tuple[int, ...]]:
    hidden = config.decoder.hidden
    own = {
        "fc.weight": (hidden, len(config.taps) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    return {**own, **layer_shapes(config.decoder)}


def find_tensors(files: ModelFiles, config: BlockConfig) -> dict[str, Stored]:
    tensors = read_headers(files)
    _refuse_variants(Fields({}, files.name), list(tensors))
    check_tensors(files.name, tensors, tensor_shapes(config))
    return tensors


class StoredBlock:
    """A drafter's weights on disk. The embedding and the head are the target's."""

    def __init__(self, tensors: Mapping[str, Stored], config: BlockConfig, format: Format) -> None:
        own = self._config = config.decoder
        self._format = format
        reader, joined = Reader(tensors, Shard(own), format), tensors["fc.weight"]
        self._weights = Weights(None, reader.layers(), reader.norm("norm"), None)
        self._features = [
            Matrix([Stacked(joined.cut(1, slice(start, start + own.hidden)))], format)
            for start in range(0, joined.shape[1], own.hidden)
        ]
        self._norm = reader.norm("hidden_norm")
        self._entries = [reader.qkv(index, queries=False) for index in range(own.layers)]

    def size(self, backend: Backend) -> int:
        context = sum(matrix.size(backend) for matrix in (*self._features, *self._entries))
        return context + weight_bytes(self._weights, backend)

    def load(self, name: str, target: Weights, backend: Backend) -> tuple[Weights, ContextWeights]:
        features, entries = ([m.pack(backend) for m in each] for each in (self._features, self._entries))
        own = pack_weights(name, self._weights, self._config, backend)
        per_pass = own.bytes_per_pass + backend.weight_bytes(
            self._config.vocabulary, self._config.hidden, self._format
        )
        whole = replace(own, embedding=target.embedding, head=target.head, bytes_per_pass=per_pass)
        return whole, ContextWeights(features, self._norm.load(backend), entries)
