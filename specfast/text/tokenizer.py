"""Loads a model's tokenizer as its files define it, whatever an editor has done to them."""

import codecs
import filecmp
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf_files import GgufFiles
from specfast.errors import ModelError, one_line
from specfast.text.gguf_tokenizer import gguf_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def tokenizer_files(files: ModelFiles) -> list[Path]:
    """Returns the files that define the tokenizer, with its vocabulary first, or none if it has none."""
    vocabulary = files.find("tokenizer.json") or files.find("tokenizer.model") or files.find("vocab.json")
    if vocabulary is None:
        return []
    found = [vocabulary, files.find("config.json"), files.find("tokenizer_config.json")]
    if vocabulary.name != "tokenizer.json":
        found += [files.find("vocab.json"), merges := files.find("merges.txt")]
        if vocabulary.name == "vocab.json" and not merges:
            raise ModelError(f"{files.name} has a vocab.json, but not the merges.txt that goes with it")
    # The hub is asked for a further file only if the tokenizer's config leaves something open.
    config = files.json("tokenizer_config.json")
    complete = "added_tokens_decoder" in config or ("eos_token" in config and "backend" in config)
    found += map(files.local if complete else files.find, ("special_tokens_map.json", "added_tokens.json"))
    found.append((files.local if config.get("chat_template") else files.find)("chat_template.jinja"))
    if not found[-1] and not config.get("chat_template"):
        found.append(files.find("chat_template.json"))
    return list(filter(None, found))


@contextmanager
def _unmarked(folder: Path, paths: list[Path]) -> Iterator[Path]:
    """Gives the folder, or a view of it without the byte-order marks that transformers trips on."""
    marked = {}
    for path in paths:
        with path.open("rb") as file:
            start = file.read(3)
        for mark in filter(start.startswith, _MARKS):
            marked[path.name] = _MARKS[mark]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.absolute().iterdir():
            if path.name in marked:
                Path(view, path.name).write_text(path.read_text(marked[path.name]), "utf-8")
            else:
                Path(view, path.name).symlink_to(path)
        yield Path(view)


def _by_class_name(folder: Path) -> "Tokenizer":
    """Has transformers build the pipeline that it knows for the tokenizer's class."""
    from transformers import AutoTokenizer

    tokenizer: Tokenizer = AutoTokenizer.from_pretrained(folder, **_OPTIONS)
    return tokenizer


def _from_tokenizer_json(folder: Path, add_bos_token: object) -> "Tokenizer":
    """Takes the pipeline in tokenizer.json as it is. The one for its class may cut a text differently."""
    from transformers import PreTrainedTokenizerFast

    tokenizer: Tokenizer = PreTrainedTokenizerFast.from_pretrained(
        folder, fix_mistral_regex=False, split_special_tokens=False, **_OPTIONS
    )
    if not {"bos_token", "eos_token"} <= tokenizer.init_kwargs.keys():  # GPT-2 leaves them to its class.
        for role, token in _by_class_name(folder).special_tokens_map.items():
            if role not in tokenizer.init_kwargs and token in tokenizer.get_vocab():
                tokenizer.add_special_tokens({role: token})
    # Beside a tokenizer.json, transformers ignores add_bos_token.
    ids, bare = (tokenizer.encode("a", add_special_tokens=added) for added in (True, False))
    if isinstance(add_bos_token, bool) and add_bos_token != (ids[:1] != bare[:1]):
        tokenizer.add_eos_token = ids[-1:] != bare[-1:]
        tokenizer.add_bos_token = add_bos_token
    return tokenizer


def _from_files(files: ModelFiles) -> "Tokenizer | None":
    if not (paths := tokenizer_files(files)):
        return None
    add_bos_token = files.json("tokenizer_config.json").get("add_bos_token")
    with _unmarked(files.folder, paths) as folder:
        tokenizer = (
            _from_tokenizer_json(folder, add_bos_token)
            if paths[0].name == "tokenizer.json"
            else _by_class_name(folder)
        )
    if not tokenizer.chat_template:  # transformers reads this file only for its processors.
        tokenizer.chat_template = files.json("chat_template.json").get("chat_template")
    return tokenizer


def load_tokenizer(files: ModelFiles) -> "Tokenizer | None":
    """An adapter's own tokenizer comes before its base's, since training may have changed it."""
    if files.adapter and (own := load_tokenizer(files.adapter.files)) is not None:
        return own
    try:
        return gguf_tokenizer(files) if isinstance(files, GgufFiles) else _from_files(files)
    except (MemoryError, ModelError):
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ModelError(f"cannot load the tokenizer of {files.name}: {one_line(error)}") from error


def special_tokens(tokenizer: "Tokenizer") -> dict[int, str]:
    """Returns the spelling of each special token, by its id."""
    named = {token: str(tokenizer.convert_ids_to_tokens(token)) for token in tokenizer.all_special_ids}
    added = tokenizer.added_tokens_decoder.items()
    return named | {token: each.content for token, each in added if each.special}


def same_files(one: ModelFiles, other: ModelFiles) -> bool:
    """Says whether two models have the very same tokenizer.json, which spares loading the second."""
    first, second = (None if each.adapter else each.find("tokenizer.json") for each in (one, other))
    return bool(first and second and filecmp.cmp(first, second, shallow=False))


def same_tokens(one: "Tokenizer", other: "Tokenizer") -> bool:
    """Compares two vocabularies, without the added tokens, which Llama 3's releases name differently."""
    added = one.added_tokens_decoder.keys() | other.added_tokens_decoder.keys()
    first, second = ({t: i for t, i in each.get_vocab().items() if i not in added} for each in (one, other))
    return first == second
