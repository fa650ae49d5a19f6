"""Loads a model's tokenizer as its files define it."""

import filecmp
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.folder import Folder
from specfast.checkpoint.gguf.files import GgufFiles
from specfast.errors import ModelError, one_line
from specfast.text.gguf_tokenizer import gguf_tokenizer
from specfast.text.reader import read_text
from specfast.text.tokenizer import ChatTemplates, Tokenizer
from specfast.utils.logging import log

_CONFIG = "tokenizer_config.json"
_TOKEN_FIELDS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
# These keys of the config only concern the methods of transformers' class.
_TRANSFORMERS_OPTIONS = "model_max_length", "model_input_names", "padding_side", "truncation_side"


def tokenizer_files(files: Folder) -> list[Path]:
    """Returns the files that define the tokenizer, with its vocabulary first, or none if it has none."""
    vocabulary = files.find("tokenizer.json") or files.find("tokenizer.model") or files.find("vocab.json")
    if vocabulary is None:
        return []
    found = [vocabulary, files.find("config.json"), files.find(_CONFIG)]
    if vocabulary.name != "tokenizer.json":
        found += [files.find("vocab.json"), merges := files.find("merges.txt")]
        if vocabulary.name == "vocab.json" and not merges:
            raise ModelError(f"{files.name} has a vocab.json, but not the merges.txt that goes with it")
    # The hub is asked for a further file only if the tokenizer's config leaves something open.
    config = files.json(_CONFIG)
    complete = "added_tokens_decoder" in config or ("eos_token" in config and "backend" in config)
    found += map(files.local if complete else files.find, ("special_tokens_map.json", "added_tokens.json"))
    if config.get("chat_template"):
        found.append(files.local("chat_template.jinja"))
    else:
        found.append(files.find("chat_template.jinja") or files.find("chat_template.json"))
    found += sorted(files.folder.glob("additional_chat_templates/*.jinja"))
    return list(filter(None, found))


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    """An adapter's own tokenizer comes before its base's, since training may have changed it."""
    tuned = _load(files.adapter.files) if files.adapter else None
    tokenizer = _load(files) if tuned is None else tuned
    if tokenizer is None and (files.find if files.needs_download else files.local)("tekken.json"):
        problem = (
            f"{files.name} has its tokenizer only as Mistral's tekken.json, so it takes token ids only:"
            " for text, take a copy with a tokenizer.json, such as Unsloth's, or a GGUF file"
        )
        if files.needs_download:
            raise ModelError(f"{problem}; for token ids, first run `hf download {files.name}`")
        log.warning("%s", problem)
    return tokenizer


def _load(files: Folder) -> Tokenizer | None:
    try:
        if isinstance(files, GgufFiles):
            return gguf_tokenizer(files)
        if not (paths := tokenizer_files(files)):
            return None
        if paths[0].name == "tokenizer.json":
            return _from_tokenizer_json(files, paths)
        return _converted(files, paths)
    except (MemoryError, ModelError):
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ModelError(f"cannot load the tokenizer of {files.name}: {one_line(error)}") from error


def same_files(one: ModelFiles, other: ModelFiles) -> bool:
    """Says whether two models have the very same tokenizer.json, which spares loading the second."""
    if one.adapter or other.adapter:
        return False
    first = one.find("tokenizer.json")
    second = other.find("tokenizer.json")
    return bool(first and second and filecmp.cmp(first, second, shallow=False))


def _from_tokenizer_json(files: Folder, paths: list[Path]) -> Tokenizer:
    data = paths[0].read_bytes()
    backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    config = _config(files, paths)

    # The config may list added tokens that tokenizer.json lacks, or describe them differently.
    listed = sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    present = backend.get_added_tokens_decoder()
    backend.add_tokens(
        [_added_token(entry) for token, entry in listed if isinstance(entry, dict) or token not in present]
    )
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):  # These have names, which templates use.
        config |= extra
        extra = []
    named = {
        role: entry
        for role, entry in config.items()
        if role.endswith("_token") and entry and isinstance(entry, str | dict)
    }
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = [entry for entry in (*named.values(), *extra) if _spelling(entry) not in known]
    backend.add_special_tokens([_added_token(entry) for entry in new])

    spellings = _tokens_of_the_model(files, backend, {"bos_token", "eos_token"} - config.keys())
    spellings |= {role: _spelling(entry) for role, entry in named.items()}

    options = {key: config[key] for key in _TRANSFORMERS_OPTIONS if config.get(key)}
    tokenizer = Tokenizer(backend, spellings, _chat_templates(files, paths), options)
    tokenizer.response_template = config.get("response_template")
    if isinstance(add_bos := config.get("add_bos_token"), bool):
        around = tokenizer.encode("")
        has_bos = around[:1] == [tokenizer.bos_token_id]
        if add_bos != has_bos:
            tokenizer.surround(add_bos, eos=len(around) > (1 if has_bos else 0))
    return tokenizer


def _config(files: Folder, paths: list[Path]) -> dict[str, Any]:
    """Returns the tokenizer's config, with what older checkpoints keep in two further files."""
    config = files.json(_CONFIG)
    if "added_tokens_decoder" in config:
        return config
    names = {path.name for path in paths}
    special = files.json("special_tokens_map.json") if "special_tokens_map.json" in names else {}
    added = files.json("added_tokens.json") if "added_tokens.json" in names else {}
    return {**config, **special, "added_tokens_decoder": {index: token for token, index in added.items()}}


def _spelling(entry: str | dict[str, Any]) -> str:
    return entry if isinstance(entry, str) else str(entry["content"])


def _added_token(entry: str | dict[str, Any]) -> Any:
    if isinstance(entry, str):
        return entry
    return tokenizers.AddedToken(**{field: entry[field] for field in _TOKEN_FIELDS if field in entry})


def _tokens_of_the_model(files: Folder, backend: tokenizers.Tokenizer, roles: set[str]) -> dict[str, str]:
    """Returns the spellings of those added tokens that config.json names for these roles, as GPT-2's does."""
    added = backend.get_added_tokens_decoder()
    config = files.json("config.json") if roles else {}
    tokens = {role: config.get(f"{role}_id") for role in roles}
    return {
        role: added[token].content
        for role, token in tokens.items()
        if isinstance(token, int) and token in added
    }


def _chat_templates(files: Folder, paths: list[Path]) -> ChatTemplates:
    """Files of Jinja come before the tokenizer's config, and that before a processor's chat_template.json."""
    templates = {
        "default" if path.name == "chat_template.jinja" else path.stem: read_text(path)
        for path in paths
        if path.suffix == ".jinja"
    }
    if templates:
        return templates["default"] if templates.keys() == {"default"} else templates
    stored = files.json(_CONFIG).get("chat_template") or files.json("chat_template.json").get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return stored


def _converted(files: Folder, paths: list[Path]) -> Tokenizer:
    """Has transformers convert a tokenizer.model, or a vocab.json with its merges."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            if path.suffix == ".model":
                shutil.copy(path, folder)
            else:  # It reads only plain UTF-8.
                Path(folder, path.name).write_text(read_text(path), "utf-8")
        converted = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    named = {role: token for role, token in converted.special_tokens_map.items() if isinstance(token, str)}
    return Tokenizer(converted.backend_tokenizer, named, _chat_templates(files, paths))
