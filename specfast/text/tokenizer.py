"""Loads a model's tokenizer, whatever an editor has done to its text files."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from specfast.checkpoint.files import ModelFiles
from specfast.errors import ModelError, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_FILES = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"),
)


@contextmanager
def _unmarked(files: ModelFiles) -> Iterator[Path]:
    """Gives the model's folder, or a view of it without the byte-order marks that transformers trips on."""
    marked = {}
    for path in filter(None, map(files.local, _FILES)):
        with path.open("rb") as file:
            start = file.read(3)
        for mark in filter(start.startswith, _MARKS):
            marked[path.name] = _MARKS[mark]
    if not marked:
        yield files.folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in files.folder.absolute().iterdir():
            if path.name in marked:
                Path(view, path.name).write_text(path.read_text(marked[path.name]), "utf-8")
            else:
                Path(view, path.name).symlink_to(path)
        yield Path(view)


def load_tokenizer(files: ModelFiles) -> "Tokenizer | None":
    if not files.has_tokenizer:
        return None
    if not any(map(files.local, ("tokenizer.json", "tokenizer.model", "merges.txt"))):
        raise ModelError(f"{files.name} has a vocab.json, but not the merges.txt that goes with it")
    from transformers import AutoTokenizer

    try:
        with _unmarked(files) as folder:
            tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelError(f"cannot load the tokenizer of {files.name}: {one_line(error)}") from error
    if not tokenizer.chat_template:  # transformers reads this file only for its processors
        tokenizer.chat_template = files.json("chat_template.json").get("chat_template")
    return tokenizer


def same_tokens(one: "Tokenizer", other: "Tokenizer") -> bool:
    """Compares two vocabularies, without the added tokens, which Llama 3's releases name differently."""
    added = one.added_tokens_decoder.keys() | other.added_tokens_decoder.keys()
    first, second = ({t: i for t, i in each.get_vocab().items() if i not in added} for each in (one, other))
    return first == second
