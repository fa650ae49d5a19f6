"""Finds the published drafters that suit a target, by what the target is and not by its name.

They are listed in catalog.json, whose keys are the fields of the classes here. Each list has the best first.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from specfast.models.config import ModelConfig
from specfast.models.shapes import tensor_shapes
from specfast.models.weights import HEAD
from specfast.text.chat_template import render
from specfast.text.tokenizer import Tokenizer
from specfast.utils.sequences import common_start

_PADDING = 1024  # Padding and a fine-tune's own tokens change a vocabulary's size by less than this.


class Candidate(NamedTuple):
    name: str
    reason: str


class DraftModels(NamedTuple):
    least_billions: float  # A target gains from them if it has this many parameters.
    base: Sequence[str]
    chat: Sequence[str]

    def names(self, billions: float, chats: bool) -> Sequence[str]:
        if billions < self.least_billions:
            return []
        return self.chat if chats else self.base


class Trained(NamedTuple):
    """Drafters that read the hidden states of one chat model. They also serve what was fine-tuned from it."""

    target: str
    hidden: int
    layers: int
    drafters: Sequence[str]
    # The other fields tell it from its family's other models of the same sizes.
    template_has: str
    template_lacks: str | None = None
    least_context: int = 0
    recurrent: bool | None = None

    def suits(self, config: ModelConfig, template: str) -> bool:
        return (
            (self.hidden, self.layers) == (config.hidden, len(config.layers))
            and self.template_has in template
            and (self.template_lacks is None or self.template_lacks not in template)
            and config.context >= self.least_context
            and self.recurrent in (None, config.is_recurrent)
        )


class Family(NamedTuple):
    """Models that share a tokenizer."""

    name: str
    model_types: Sequence[str]
    vocabulary: int
    id_of_the: int  # The tokenizer has this id for " the".
    draft_models: Sequence[DraftModels]
    trained: Sequence[Trained]

    def includes(self, config: ModelConfig, tokenizer: Tokenizer) -> bool:
        return (
            config.model_type in self.model_types
            and abs(self.vocabulary - config.vocabulary) < _PADDING
            and tokenizer.encode("of the", add_special_tokens=False)[-1:] == [self.id_of_the]
        )


class Catalog(NamedTuple):
    format: int  # The version of the file's layout.
    families: Sequence[Family]
    for_any_model: DraftModels  # These draft through text.
    mirrors: Mapping[str, str]  # Each gated drafter has an ungated copy.
    trained_without_thinking: Sequence[str]  # Their targets think by default.
    config_corrections: Mapping[str, Mapping[str, Any]]  # The trainer used these values, and saved others.


@cache
def load() -> Catalog:
    stored = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    for family in stored["families"]:
        family["draft_models"] = [DraftModels(**each) for each in family.get("draft_models", [])]
        family["trained"] = [Trained(**each) for each in family.get("trained", [])]
    stored["families"] = [Family(**each) for each in stored["families"]]
    stored["for_any_model"] = DraftModels(**stored["for_any_model"])
    return Catalog(**stored)


def copies(name: str) -> list[str]:
    """Returns the names under which a drafter is published."""
    mirror = load().mirrors.get(name)
    return [name, mirror] if mirror else [name]


def _billions(config: ModelConfig) -> float:
    shapes = tensor_shapes(config)
    return sum(math.prod(shape) for name, shape in shapes.items() if not (config.tied and name == HEAD)) / 1e9


def _chats(config: ModelConfig, tokenizer: Tokenizer) -> bool:
    """Says whether the model ends its turn. Some base models have a template too, but would write on."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "42"}]
    with suppress(Exception):  # A template can raise anything.
        templates = tokenizer.chat_template
        template = templates["default"] if isinstance(templates, dict) else templates
        text = render(template or "", chat, tokenizer.named_tokens)
        return bool(
            {*config.end_tokens, tokenizer.eos_token_id}
            & {*tokenizer.encode(text.rpartition("42")[2], add_special_tokens=False)}
        )
    return False


def _likeness(one: str, other: str) -> int:
    return common_start(*(PurePath(name).name.lower().encode() for name in (one, other)))


def candidates(config: ModelConfig, tokenizer: Tokenizer, own_name: str) -> Iterator[Candidate]:
    """Yields the drafters for a target, best first.

    Its name only orders those of one family, since nothing else tells Qwen2.5-Coder from Qwen2.5.
    """
    billions = _billions(config)
    chats = _chats(config, tokenizer)
    if family := next((each for each in load().families if each.includes(config, tokenizer)), None):
        for trained in family.trained:
            if chats and trained.suits(config, str(tokenizer.chat_template)):
                reason = f"the model has the sizes, the tokenizer and the chat template of {trained.target}"
                yield from (Candidate(name, reason) for name in trained.drafters)
        reason = f"the model has the architecture and the tokenizer of {family.name}"
        for models in family.draft_models:
            names = sorted(models.names(billions, chats), key=lambda name: -_likeness(name, own_name))
            yield from (Candidate(name, reason) for name in names)
    for name in load().for_any_model.names(billions, chats):
        yield Candidate(name, "it can draft for any model, and no closer one is at hand")
