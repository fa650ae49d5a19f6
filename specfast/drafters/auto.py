"""Turns the argument `draft` into a drafter, and makes the choice for `draft="auto"`."""

import os
import re
import warnings
from typing import NamedTuple

from specfast.checkpoint.files import ModelFiles
from specfast.drafters.registry import DrafterSpec, open_drafter
from specfast.errors import CapacityError, ModelError
from specfast.loader.loader import CacheSize, Loader
from specfast.utils.logging import log

_LLAMA_3 = r"meta-llama/(Meta-)?Llama-3(\.[123])?-(3|8|70|405)B"
_OWNERS = "meta-llama", "Qwen", "mistralai", "HuggingFaceTB"  # Others publish their models in 4 bits.
_SIBLINGS = {  # The first pattern that matches a target counts.
    r"meta-llama/(Meta-)?Llama-3\.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    r"Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    r"Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    r"Qwen/Qwen3-(14|32)B": "Qwen/Qwen3-0.6B",
    r"Qwen/Qwen3-4B-(Instruct|Thinking)-2507": "Qwen/Qwen3-0.6B",
    r"Qwen/Qwen3-(4|8|14)B-Base": "Qwen/Qwen3-0.6B-Base",
    r"Qwen/(Qwen2|Qwen2\.5|Qwen2\.5-Coder)-(?:1\.5|3|7|14|32|72)B(-Instruct)?": r"Qwen/\1-0.5B\2",
    r"mistralai/Mistral-Large-Instruct-2407": "mistralai/Mistral-7B-Instruct-v0.3",
    r"(openai-community/)?gpt2(-medium|-large|-xl)?": "distilbert/distilgpt2",
    r"facebook/opt-(350m|(1\.3|2\.7|6\.7|13|30|66)b)": "facebook/opt-125m",
    r"HuggingFaceTB/SmolLM2-(360M|1\.7B)": "HuggingFaceTB/SmolLM2-135M",
    r"HuggingFaceTB/SmolLM2-(360M|1\.7B)-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"meta-llama/Llama-2-(7|13)b(-chat)?-hf": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    r"meta-llama/Llama-2-70b-hf": "meta-llama/Llama-2-7b-hf",
    r"meta-llama/Llama-2-70b-chat-hf": "meta-llama/Llama-2-7b-chat-hf",
    _LLAMA_3: "meta-llama/Llama-3.2-1B",
    _LLAMA_3 + "-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
}


class DrafterChoice(NamedTuple):
    name: str | None  # This is a hub id, a folder or "lookup", or None for no speculation.
    spec: DrafterSpec | None  # Lookup needs nothing loaded, so it has none.
    cache: CacheSize  # A cache of this size fits beside the drafter.


def choose_drafter(draft: str | os.PathLike[str] | None, loader: Loader) -> DrafterChoice:
    def opened(name: str | os.PathLike[str]) -> DrafterChoice:
        spec = open_drafter(files := ModelFiles(name), loader)
        return DrafterChoice(files.name, spec, loader.size_cache(spec.weight_bytes, spec.bytes_per_token))

    def without_model(name: str | None = "lookup") -> DrafterChoice:
        return DrafterChoice(name, None, loader.size_cache())

    if draft is None or (isinstance(draft, str) and draft.lower() == "none"):
        return without_model(None)
    if draft != "auto":
        return without_model() if draft == "lookup" else opened(draft)
    if (name := sibling(loader.target.name)) is None:
        choice = without_model()
        log.info("drafting by lookup, as no draft model is known for %s", loader.target.name)
        return choice
    try:
        choice = opened(name)
        log.info("drafting with %s", name)
    except (ModelError, CapacityError) as error:
        choice = without_model()
        warnings.warn(f"drafting by lookup, as the draft model cannot be had: {error}", stacklevel=1)
    return choice


def sibling(target: str) -> str | None:
    """Returns the hub id of a drafter that is known to suit a target on the hub."""
    if found := re.fullmatch(r"unsloth/(.+?)(-unsloth)?-bnb-4bit", target, re.IGNORECASE):
        return next(filter(None, (sibling(f"{owner}/{found[1]}") for owner in _OWNERS)), None)
    for pattern, draft in _SIBLINGS.items():
        if found := re.fullmatch(pattern, target, re.IGNORECASE):
            return found.expand(draft)
    return None
