"""Reads the config of a DFlash drafter (arXiv 2602.06036), and refuses its look-alikes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from specfast.backends.state import NODES
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.models.config import Attention, ModelConfig
from specfast.models.families.common import sliding_layers
from specfast.models.families.llama import llama_like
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
# These keys change the maths, unless they have these values.
_NEUTRAL = {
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
class DFlashConfig:
    decoder: ModelConfig
    size: int  # A block has this many tokens, its anchor included.
    mask_token: int
    aux_layers: list[int]  # It reads these hidden states of the target, numbered as `Decoder.forward` does.
    causal: list[bool]  # Each layer attends either causally or to the whole block.


def _variant(names: list[str]) -> str | None:
    return next((v for v, signs in _VARIANTS.items() if any(s in n for s in signs for n in names)), None)


def _names(config: Fields) -> list[str]:
    values = {**config.values, **config.section("dflash_config")}
    named = [str(values.get(key)) for key in ("architectures", "model_type", "projector_type")]
    return named + [key for key, value in values.items() if value is not None]


def refuse_variants(config: Fields, names: list[str]) -> None:
    if variant := _variant(names):
        raise config.refuse(f"{variant} drafters are not supported: take a plain DFlashDraftModel")


def looks_like_dflash(config: Fields) -> bool:
    """Accepts the variants too, so that they are refused by name."""
    names = _names(config)
    return bool(_variant(names)) or any("dflash" in name.lower() for name in names)


def read_config(files: ModelFiles, target: ModelConfig, tokenizer: "Tokenizer | None") -> DFlashConfig:
    config = Fields(files.json("config.json"), files.name)
    section = config.section("dflash_config")
    both = Fields({**config.values, **section}, files.name)
    refuse_variants(config, _names(config))
    if config.get("architectures") != ["DFlashDraftModel"]:
        raise config.refuse(f"the architecture {config.get('architectures')} is not DFlashDraftModel")
    unknown = [key for key, value in section.items() if value and key not in {*_KEYS, *_NEUTRAL}]
    for key in unknown + [key for key, plain in _NEUTRAL.items() if both.get(key, plain) != plain]:
        raise config.refuse(f"{key} in its config is not part of plain DFlash, and is not supported")
    if (files.local if files.cached else files.find)("mask_embedding.pt"):
        raise config.refuse("a mask_embedding.pt is not part of plain DFlash, and is not supported")

    decoder = llama_like(config, head_dim=128, qk_norm=True)
    for key, own in (
        ("hidden_size", target.hidden),
        ("num_target_layers", len(target.layers)),
        ("vocab_size", target.vocabulary),
    ):
        if config.size(key) != own:
            raise config.refuse(f"it was made for another target: its {key} is {config.size(key)}, not {own}")
    if target.embedding_width:
        raise config.refuse("it cannot share the embedding of a target that projects its own")
    size = both.size("block_size", most=NODES)
    if size == 1:
        raise config.refuse("a block_size of 1 leaves nothing to draft")
    mixers, causal = _attention(both, decoder, size)
    return DFlashConfig(
        decoder.with_mixers(mixers),
        size,
        _mask_token(both, target, tokenizer),
        [layer + 1 for layer in target_layers(both, len(decoder.layers), len(target.layers))],
        causal,
    )


def _attention(config: Fields, model: ModelConfig, size: int) -> tuple[list[Attention], list[bool]]:
    """Returns each layer's attention and whether it is causal, which by default only sliding layers are."""
    sliding, mixers = sliding_layers(config, [False] * len(model.layers)), model.mixers
    causal = [config.flag("is_causal", config.flag("causal", slides)) for slides in sliding]
    for index, mixer in enumerate(mixers):
        if sliding[index] or config.flag("use_swa"):
            window = config.size("swa_window_size" if config.get("swa_window_size") else "sliding_window")
            if not causal[index] and window < size - 1:
                raise config.refuse(
                    f"a non-causal window of {window} within a block of {size} is not supported"
                )
            # A non-causal window counts the keys to either side, without the row's own.
            mixers[index] = replace(mixer, window=window + (not causal[index]))
    return mixers, causal


def target_layers(config: Fields, own: int, targets: int) -> list[int]:
    spread = [round(1 + i * (targets - 4) / (own - 1)) for i in range(own)] if own > 1 else [targets // 2]
    ids = config.get("target_layer_ids", spread)
    if not isinstance(ids, list) or not ids or not all(is_integer(i) and 0 <= i < targets for i in ids):
        raise config.refuse(f"target_layer_ids must list layers from 0 to {targets - 1}, not {ids!r}")
    return ids


def _mask_token(config: Fields, target: ModelConfig, tokenizer: "Tokenizer | None") -> int:
    """Returns the mask token's id. The earliest drafters name none, and add one to the tokenizer."""
    token = config.get("mask_token_id")
    if token is None and tokenizer is not None:
        token = tokenizer.get_added_vocab().get("<|MASK|>", len(tokenizer))
    if not is_integer(token) or not 0 <= token < target.vocabulary:
        raise config.refuse(f"mask_token_id must be an id from 0 to {target.vocabulary - 1}, not {token!r}")
    return int(token)
