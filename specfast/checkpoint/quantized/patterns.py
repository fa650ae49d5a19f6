"""Matches modules against the lists in a quantisation config, such as that of the modules left alone."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from specfast.checkpoint.tensors import TEXT_MODEL

_REGEX = "re:"  # compressed-tensors starts a regular expression with this.
# A checkpoint has its text model under one of these prefixes.
_PREFIXES = "model.", "model.language_model.", "language_model.model."


@dataclass(frozen=True)
class ModulePatterns:
    """A pattern is a regular expression, or the end of a module's name, in which a star stands for anything.

    The patterns only serve to size a model before its download. Where it is unclear whether one matches,
    it does not, so the estimate errs on the low side.
    """

    patterns: tuple[str, ...] = ()
    with_children: bool = True  # A name also stands for the modules within that one.

    @cached_property
    def _names(self) -> re.Pattern[str]:
        names = (TEXT_MODEL.sub("model.", name) for name in self.patterns if not name.startswith(_REGEX))
        choices = (re.escape(name).replace(r"\*", ".*") for name in names if name)
        end = r"(\.|$)" if self.with_children else "$"
        return re.compile(rf"(^|\.)({'|'.join(choices)}){end}")

    @cached_property
    def _regexes(self) -> list[re.Pattern[str]]:
        regexes = []
        for pattern in self.patterns:
            if pattern.startswith(_REGEX):
                with suppress(re.error):
                    regexes.append(re.compile(pattern.removeprefix(_REGEX)))
        return regexes

    def __contains__(self, module: str) -> bool:
        """Takes a module's name within the text model, like `layers.0.mlp.up_proj`, or `lm_head`."""
        spellings = [module] if module == "lm_head" else [prefix + module for prefix in _PREFIXES]
        if self._names.search(spellings[0]):
            return True
        return any(all(map(regex.match, spellings)) for regex in self._regexes)
