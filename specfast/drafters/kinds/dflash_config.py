"""Reads the config of a block drafter: DFlash (arXiv 2602.06036), or one that builds on it.

JetSpec is DFlash with `causal_head`, which masks the block causally.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from specfast.backends.base import SOFTCAP
from specfast.backends.state import NODES
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.drafters.kinds.trained import NEUTRAL, TrainedConfig, check_target, flattened, hidden_state_ids
from specfast.loader.loader import Loader
from specfast.models.config import ModelConfig
from specfast.models.families.common import llama_like, sliding_layers
from specfast.models.layers.attention import AttentionConfig
from specfast.settings import is_integer

_CAP = "final_logit_softcapping"
_KEYS = {
    "attention_mode",
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "target_hidden_size",
    "causal",
    "causal_head",
    "use_swa",
    "swa_window_size",
}
# Most of these would run without an error, and only be wrong more often. A sign is part of the
# architecture's or model type's name, a config key, or part of a tensor's name.
_UNSUPPORTED = {
    "Domino": ("Domino", "domino", "shift_label", "prefix_gru.", "embed_proj."),
    "LiLiCorr": ("LiLiCorr",),
    "Muse Glimmer": ("muse_glimmer", "encoder.fc."),
    "XPress": ("XPress", "xpress"),
}


@dataclass(frozen=True)
class DFlashConfig(TrainedConfig):
    size: int  # A block has this many rows, its anchor included.
    mask_token: int
    from_anchor: bool = False  # With True, each row predicts the token after its own, the anchor's too.


def signs(config: Fields) -> list[str]:
    """Returns the names in a config that may tell its kind: those of its type, and its keys."""
    values = {**config.values, **config.section("dflash_config")}
    types = "architectures", "model_type", "projector_type", "speculators_model_type"
    return [str(values.get(key)) for key in types] + [
        key for key, value in values.items() if value is not None
    ]


def has_sign(names: list[str], *wanted: str) -> bool:
    return any(sign in name for sign in wanted for name in names)


def refuse_unsupported(config: Fields, names: list[str]) -> None:
    for variant, variant_signs in _UNSUPPORTED.items():
        if has_sign(names, *variant_signs):
            raise config.refuse(
                f"{variant} drafters are not supported: take DFlash, DFlash2, DSpark or JetSpec"
            )


def looks_like_dflash(config: Fields) -> bool:
    """Accepts the unsupported variants too, so that they are refused by name."""
    return has_sign(
        signs(config), "DFlash", "dflash", *(sign for variant in _UNSUPPORTED.values() for sign in variant)
    )


def read_config(
    files: ModelFiles,
    loader: Loader,
    architectures: Collection[str],
    more_keys: Collection[str] = (),
    from_anchor: bool = False,
) -> tuple[DFlashConfig, Fields]:
    """Returns what all block drafters share, and the flattened config for a kind's own keys."""
    stored = Fields(files.json("config.json"), files.name)
    target = loader.config
    refuse_unsupported(stored, signs(stored))
    config = flattened(stored, {key: value for key, value in NEUTRAL.items() if key != _CAP})
    if (cap := config.get(_CAP, 0)) not in (0, SOFTCAP):
        raise config.refuse(f"{_CAP} = {cap!r} is not supported, only {SOFTCAP:g}")
    speculators = bool(stored.get("speculators_model_type"))
    if not speculators and stored.get("architectures") not in [[name] for name in architectures]:
        raise config.refuse(
            f"the architecture {stored.get('architectures')} is not {' or '.join(architectures)}"
        )
    for key, value in stored.section("dflash_config").items():
        if value and key not in {*_KEYS, *NEUTRAL, *more_keys}:
            raise config.refuse(f"{key} in its dflash_config is not supported")
    if (mode := config.get("attention_mode", "gqa")) not in (
        "gqa",
        "mha",
    ):  # The head counts tell these apart.
        raise config.refuse(f"the attention_mode {mode!r} is not supported, only 'gqa' and 'mha'")
    if (files.local if files.cached else files.find)("mask_embedding.pt"):
        raise config.refuse("a mask_embedding.pt is not supported")
    for width_key in ("hidden_size", "target_hidden_size"):
        check_target(config, target, width_key)

    decoder = llama_like(config, head_dim=None if config.get("model_type") == "llama" else 128, qk_norm=True)
    decoder = replace(
        decoder,
        vocabulary=config.size("draft_vocab_size", target.vocabulary, target.vocabulary),
        # Gemma 4 scales its embedding. The package speculators trains on the table's rows as they are.
        embedding_scale=1 if speculators else target.embedding_scale,
        head_activation="softcap" if cap else "none",
    )
    from_anchor = config.flag("sample_from_anchor", from_anchor)
    size = config.size("block_size", least=1 if from_anchor else 2, most=NODES - 1 if from_anchor else NODES)
    if speculators:
        aux_layers = hidden_state_ids(config, "aux_hidden_state_layer_ids", [], target, shift=0)
    else:
        spread = default_layers(len(decoder.layers), len(target.layers))
        aux_layers = hidden_state_ids(config, "target_layer_ids", spread, target, shift=1)
    decoder = decoder.with_mixers(_attention(config, decoder, size))
    return DFlashConfig(decoder, target, aux_layers, size, _mask_token(config, loader), from_anchor), config


def _attention(config: Fields, model: ModelConfig, size: int) -> list[AttentionConfig]:
    """Returns each layer's attention. By default only the sliding layers are causal."""
    sliding = sliding_layers(config, [False] * len(model.layers))
    both_ways = config.flag("sliding_window_non_causal", config.get("speculators_model_type") == "dflash2")
    mixers = []
    for mixer, slides in zip(model.of_kind(AttentionConfig), sliding, strict=True):
        causal = config.flag("causal_head") or config.flag(
            "is_causal", config.flag("causal", slides and not both_ways)
        )
        window = None
        if slides or config.flag("use_swa"):
            window = config.size("swa_window_size" if config.get("swa_window_size") else "sliding_window")
            if not causal and window < size:
                raise config.refuse(
                    f"a non-causal window of {window} within a block of {size} is not supported"
                )
        mixers.append(replace(mixer, window=window, causal=causal))
    return mixers


def default_layers(layers: int, targets: int) -> list[int]:
    return (
        [round(1 + i * (targets - 4) / (layers - 1)) for i in range(layers)] if layers > 1 else [targets // 2]
    )


def _mask_token(config: Fields, loader: Loader) -> int:
    """Returns the mask token's id. The earliest drafters name none, and add one to the tokenizer."""
    token = config.get("mask_token_id")
    vocabulary = loader.config.vocabulary
    if token is None and loader.tokenizer is not None:
        token = loader.tokenizer.added_tokens.get("<|MASK|>", len(loader.tokenizer))
    if not is_integer(token) or not 0 <= token < vocabulary:
        raise config.refuse(f"mask_token_id must be an id from 0 to {vocabulary - 1}, not {token!r}")
    return int(token)
