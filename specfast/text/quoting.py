"""Lets only a chat template write control tokens, so that no message can forge a turn.

A secret mark is put before each control token in the template's source. In the rendered chat, a spelling
with the mark is that token. One without it is text, whatever its origin and the template's edits.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import tokenizers

from specfast.text.tokenizer import Tokenizer

# Added tokens of these shapes give a chat its structure, even where they are not declared special.
_STRUCTURAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|</?(think|tool\w*)>")
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")
# A spelling like these is ordinary text, and in a template's source it may be code.
_ORDINARY = re.compile(r"[a-z]+|\s+|[ -~]{0,2}")
# This finds the start of a token that the template puts together, as Phi's does with '<|' + role + '|>'.
_OPENING = re.compile(r"""[<\[][^<\[\s'"{%]*(?=['"]\s*[+~]|\{\{|\{\}|%s)""")
_ROLE_TOKEN = re.compile(r"\W+(system|developer|user|assistant|tool)\W+", re.IGNORECASE)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def control_tokens(tokenizer: Tokenizer, template: str) -> dict[str, int]:
    """Returns the special tokens and the added ones that structure a chat. Others, like <table>, are text."""
    found = {spelling: token for token, spelling in tokenizer.special_tokens.items()}
    for spelling, token in tokenizer.added_tokens.items():
        in_template = _TAG.fullmatch(spelling) and spelling in template
        if in_template or _STRUCTURAL.fullmatch(spelling) or _ROLE_TOKEN.fullmatch(spelling):
            found[spelling] = token
    return {spelling: token for spelling, token in found.items() if not _ORDINARY.fullmatch(spelling)}


class MarkedTemplate:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._tokens = control_tokens(tokenizer, template)
        self._spelling = _any_of(self._tokens)
        self._mark = str(10**20 + secrets.randbits(64))  # Digits pass unchanged through a template's filters.
        self.source = self._with_marks(_OPENING.sub(self._mark_opening, template), self._spelling)
        # A template may also write a token through a variable, such as eos_token.
        self.variables = {
            name: self._with_marks(value, self._spelling) for name, value in tokenizer.named_tokens.items()
        }

    def _with_marks(self, text: str, spelling: re.Pattern[str]) -> str:
        return spelling.sub(lambda found: self._mark + found[0], text)

    def _mark_opening(self, found: re.Match[str]) -> str:
        """A bare bracket only counts before a role, since templates also make XML tags of a schema's keys."""
        opening = found[0]
        longer = [each for each in self._tokens if each.startswith(opening) and each != opening]
        if opening in ("<", "</", "["):
            longer = [each for each in longer if _ROLE_TOKEN.fullmatch(each)]
        return self._mark + opening if longer else opening

    def trust(self, text: str, spellings: Iterable[str]) -> str:
        """Lets those of these spellings that are control tokens be so in this text."""
        return self._with_marks(text, _any_of(self._tokens.keys() & spellings))

    def disguise(self, name: str) -> str:
        """Returns a name that the template does not recognise. The mark is dropped from what it writes."""
        return name + self._mark

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "")

    def correct(self, rendered: str, ids: list[int]) -> list[int]:
        """Takes a rendered chat and the ids of its unmarked text. Returns ids in which text stays text."""
        first, *pieces = rendered.split(self._mark)
        marked = []
        aliased = [first]
        for piece in pieces:
            if found := self._spelling.match(piece):
                marked.append(token := self._tokens[found[0]])
                piece = self._alias(token) + piece[found.end() :]
            aliased.append(piece)
        control = set(self._tokens.values())
        if [token for token in ids if token in control] == marked:
            return ids
        reader, originals = self._reader
        (encoding,) = reader.encode_batch_fast(["".join(aliased)], add_special_tokens=False)
        return [originals.get(token, token) for token in encoding.ids]

    def _alias(self, token: int) -> str:
        return f"{self._mark}{token:010}"

    @cached_property
    def _reader(self) -> tuple[Any, dict[int | None, int]]:
        """A tokenizer that knows the control tokens only by their aliases, and the token for each alias."""
        definition = json.loads(self._tokenizer.backend.to_str())
        added = {entry["id"]: entry for entry in definition["added_tokens"]}
        for entry in added.values():
            entry["special"] = entry["content"] in self._tokens
        reader = tokenizers.Tokenizer.from_str(json.dumps(definition))
        reader.encode_special_tokens = True  # It reads their spellings as text.
        flags = "single_word", "lstrip", "rstrip", "normalized"
        reader.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token), **{flag: added.get(token, {}).get(flag, False) for flag in flags}
                )
                for token in self._tokens.values()
            ]
        )
        return reader, {reader.token_to_id(self._alias(token)): token for token in self._tokens.values()}
