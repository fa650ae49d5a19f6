"""Turns the argument `draft` into a drafter, and makes the choice for `draft="auto"`."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from specfast.checkpoint.folder import is_at_hand
from specfast.checkpoint.hub import hub_answers
from specfast.drafters import catalog, kinds
from specfast.drafters.kinds.custom import CustomDrafter
from specfast.drafters.kinds.gemma4_assistant import assistant_beside
from specfast.drafters.kinds.mtp import has_mtp, open_mtp
from specfast.drafters.ngram import LOOKUP
from specfast.drafters.registry import DrafterSpec, open_drafter
from specfast.errors import CapacityError, ModelError
from specfast.loader.loader import Loader
from specfast.loader.sizing import CacheSize
from specfast.models.opening import open_model
from specfast.settings import Drafter
from specfast.utils.logging import log

_MTP = "mtp"
_HOW = "to choose another, set draft (--draft)"


class DrafterChoice(NamedTuple):
    name: str | None  # This is a hub id, a folder, a class's name or "lookup", or None for no speculation.
    spec: DrafterSpec | None  # Lookup needs nothing loaded, so it has none.
    cache: CacheSize  # A cache of this size fits beside the drafter.


def choose_drafter(draft: str | os.PathLike[str] | Drafter | None, loader: Loader) -> DrafterChoice:
    if draft is None or (isinstance(draft, str) and draft.lower() == "none"):
        return DrafterChoice(None, None, loader.size_cache())
    if not isinstance(draft, str | os.PathLike):
        custom = CustomDrafter(draft, loader.config.vocabulary)
        return DrafterChoice(custom.name, DrafterSpec(lambda target: custom), loader.size_cache())
    if draft == LOOKUP:
        return DrafterChoice(LOOKUP, None, loader.size_cache())
    if draft == "auto":
        return _own(loader) or _best(loader)
    return _opened(draft, loader)


def _own(loader: Loader) -> DrafterChoice | None:
    """Takes the drafter that came with the model: its MTP layer, or the assistant beside its GGUF file."""
    what = "the model's own MTP layer"
    try:
        if has_mtp(loader):
            choice = _sized(_MTP, open_mtp(loader), loader)
        elif path := assistant_beside(loader):
            what = f"the assistant in {path}"
            choice = _opened(path, loader)
        else:
            return None
    except (ModelError, CapacityError) as error:
        warnings.warn(f"{what} cannot draft: {error}", stacklevel=1)
        return None
    log.info("drafting with %s; %s", what, _HOW)
    return choice


def _sized(name: str, spec: DrafterSpec, loader: Loader) -> DrafterChoice:
    size = loader.size_cache(spec.weight_bytes, spec.bytes_per_token, spec.most_tokens, spec.bytes_per_slot)
    return DrafterChoice(name, spec, size)


def _opened(name: str | os.PathLike[str], loader: Loader) -> DrafterChoice:
    kinds.register_all()
    return _sized(os.fspath(name), open_drafter(open_model(name), loader), loader)


def _any_copy(name: str, loader: Loader, online: Callable[[], bool]) -> DrafterChoice:
    """Opens a drafter or its ungated mirror, and first whichever is cached."""
    errors = []
    for copy in sorted(catalog.copies(name), key=lambda copy: not is_at_hand(copy)):
        if not is_at_hand(copy) and not online():
            errors.append(ModelError(f"{name} is not in the cache, and the hub cannot be reached"))
            continue
        try:
            return _opened(copy, loader)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def _best(loader: Loader) -> DrafterChoice:
    """Takes the first candidate that can be had and that fits. Offline, only cached ones can."""
    suited = (
        []
        if loader.tokenizer is None
        else list(catalog.candidates(loader.config, loader.tokenizer, loader.target.name))
    )
    failures: dict[str, str] = {}
    online = cache(lambda: hub_answers(suited[0].name))
    for name, reason in suited:
        if name in failures:
            continue
        try:
            choice = _any_copy(name, loader, online)
        except (ModelError, CapacityError) as error:
            failures[name] = str(error)
            continue
        if failures:
            warnings.warn(f"the best drafter cannot be had: {failures[suited[0].name]}", stacklevel=1)
        log.info("drafting with %s, as %s; %s", choice.name, reason, _HOW)
        if name in catalog.load().trained_without_thinking:
            log.info(
                "that drafter was trained without thinking, so expect less from it while the model thinks"
            )
        return choice
    choice = DrafterChoice(LOOKUP, None, loader.size_cache())
    if failures:
        warnings.warn(
            f"drafting by lookup, as no drafter can be had: {failures[suited[0].name]}", stacklevel=1
        )
    else:
        why = (
            "has no tokenizer to tell its family by"
            if loader.tokenizer is None
            else "is too small to gain from a draft model"
        )
        log.info("drafting by lookup, as the model %s; %s", why, _HOW)
    return choice
