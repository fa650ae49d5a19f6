"""Builds the tokenizer that a GGUF file's metadata describe."""

from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from specfast.checkpoint.gguf.files import GgufFiles
from specfast.text.tokenizer import Tokenizer


class _Type(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)


class _Split(NamedTuple):
    """Says how a byte-level tokenizer cuts a text before it merges. The values are its tokenizer.json's."""

    pattern: str | None  # None stands for GPT-2's.
    digits: bool = False  # Each digit is first cut off.
    whole_words: bool = False  # A word that is a token is taken as one, whatever the merges would give.
    nfc: bool = False
    starts: bool = False  # A text gets the start token, if the file does not say.


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
# In these two, combining marks belong to the words.
_MARKED_WORDS = _WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
_UNMARKED_SIGNS = r" ?[^\s\p{L}\p{M}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{one}{_LOWER}{other}" for one, other in ("*+", "+*")]
_ENDED = "|".join(word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _CASED)
_LLAMA_3 = _Split(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}", whole_words=True)
_SPLITS = {
    **dict.fromkeys(("gpt-2", "phi-2"), _Split(None)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Split(None, digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA_3._replace(starts=True)),
    "smaug-bpe": _LLAMA_3,
    "dbrx": _Split(_LLAMA_3.pattern),
    "gpt-4o": _Split(rf"{_ENDED}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _Split(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}", nfc=True)
    ),
    "qwen35": _Split(rf"{_MARKED_WORDS}|\p{{N}}|{_UNMARKED_SIGNS}[\r\n]*|{_SPACES}", nfc=True),
    "tekken": _Split(
        rf"{'|'.join(_CASED)}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}", whole_words=True, starts=True
    ),
}


def _byte_level(files: GgufFiles, ids: dict[str, int]) -> tuple[Backend, bool]:
    if (split := _SPLITS.get(name := files.metadata.get("tokenizer.ggml.pre"))) is None:
        raise files.metadata.refuse(
            f"its tokenizer.ggml.pre is {name!r}, and only {', '.join(_SPLITS)} are known;"
            " take the model's original files, or a newer conversion"
        )
    tokenizer = Backend(models.BPE(ids, _listed_merges(files), ignore_merges=split.whole_words))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if split.digits else []
    steps += [pre_tokenizers.Split(Regex(split.pattern), "isolated")] if split.pattern else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split.pattern)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if split.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, split.starts


def _listed_merges(files: GgufFiles) -> list[tuple[str, str]]:
    return [(first, second) for first, second in (merge.split(" ") for merge in files.listed("merges"))]


def _scored_merges(files: GgufFiles, ids: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """Any two pieces that make a third are a merge, and its score is their priority."""
    scores = files.listed("scores")
    pieces = sorted(
        (piece for piece in ids if types[ids[piece]] == _Type.NORMAL), key=lambda piece: -scores[ids[piece]]
    )
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _is_gemma4(files: GgufFiles) -> bool:
    """Ollama's files give their tokenizer the kind "llama", and tell only by the second key."""
    return "gemma4" in (files.metadata.get("tokenizer.ggml.model"), files.metadata.get("tokenizer.ggml.pre"))


def _sentencepiece(files: GgufFiles, ids: dict[str, int], types: list[int]) -> tuple[Backend, bool]:
    merges = _listed_merges(files) if _is_gemma4(files) else _scored_merges(files, ids, types)
    unknown = next((piece for piece in ids if types[ids[piece]] == _Type.UNKNOWN), None)
    tokenizer = Backend(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", "▁")]
    after: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    is_gemma = str(files.metadata.get("general.architecture")).startswith("gemma")  # Ollama's lack the key.
    if files.metadata.flag("tokenizer.ggml.add_space_prefix", not is_gemma):
        before = [normalizers.Prepend("▁"), *before]
        after = [*after, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer = normalizers.Sequence(before)
    tokenizer.decoder = decoders.Sequence(after)
    return tokenizer, True


def gguf_tokenizer(files: GgufFiles) -> Tokenizer | None:
    tokens = files.listed("tokens")
    if not tokens:
        return None
    types = list(files.listed("token_type")) or [_Type.NORMAL] * len(tokens)
    for token in files.spelled_ends:  # Some converters gave these the type of ordinary text.
        types[token] = _Type.CONTROL
    used = 1 + max(index for index, kind in enumerate(types) if kind != _Type.UNUSED)  # The rest only pad.
    ids = {token: index for index, token in enumerate(tokens[:used])}
    if (kind := files.metadata.get("tokenizer.ggml.model")) not in ("gpt2", "llama", "gemma4"):
        raise files.metadata.refuse(
            f"a tokenizer of the kind {kind!r} is not supported: take the model's original files"
        )
    backend, starts = _byte_level(files, ids) if kind == "gpt2" else _sentencepiece(files, ids, types)
    # Phi-3's markers of a turn swallow the white space behind them.
    strips = (kind, files.metadata.get("general.architecture")) == ("llama", "phi3")
    added = _Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED
    backend.add_tokens(
        [
            AddedToken(
                token,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=kind != _Type.USER_DEFINED,
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in added
        ]
    )

    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    named = {
        role: tokens[index]
        for role, key in roles.items()
        if (index := files.metadata.get(f"tokenizer.ggml.{key}_token_id")) in range(used)
    }
    template = files.metadata.get("tokenizer.chat_template")
    if for_tools := files.metadata.get("tokenizer.chat_template.tool_use"):
        template = {"default": template, "tool_use": for_tools}
    tokenizer = Tokenizer(backend, named, template)
    tokenizer.surround(
        # Early files of Gemma 4 deny it by mistake.
        bos=_is_gemma4(files) or files.metadata.flag("tokenizer.ggml.add_bos_token", starts),
        eos=files.metadata.flag("tokenizer.ggml.add_eos_token", False),
    )
    return tokenizer
