"""Lists the published drafters that suit a target, by what the target is and not by its name."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from specfast.models.config import ModelConfig
from specfast.models.shapes import tensor_shapes
from specfast.models.weights import HEAD
from specfast.text.chat_template import render
from specfast.text.tokenizer import Tokenizer
from specfast.utils.sequences import common_start


class Candidate(NamedTuple):
    name: str
    reason: str


class _Family(NamedTuple):
    name: str
    model_type: str
    vocabulary: int  # Padding and a fine-tune's own tokens may change this a little.
    the: int  # The tokenizer has this id for " the".
    least: float  # A model gains from the drafters if it has this many billions of parameters.
    base: tuple[str, ...]
    chat: tuple[str, ...] = ()  # Without these, a chat model gets the base model's.


class _Trained(NamedTuple):
    """Drafters that read the hidden states of one chat model. They also serve what was fine-tuned from it."""

    target: str
    family: str
    hidden: int
    layers: int
    in_template: str  # This word and the context tell it from other models of the same sizes.
    least_context: int
    drafters: tuple[str, ...]


def _instruct(*names: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return names, tuple(f"{name}-Instruct" for name in names)


_SMOLLM2 = _instruct("HuggingFaceTB/SmolLM2-135M")
_FAMILIES = [
    _Family("SmolLM2", "llama", 49152, 260, 0.3, *_SMOLLM2),
    _Family("Llama 3", "llama", 128256, 279, 3, *_instruct("meta-llama/Llama-3.2-1B")),
    _Family(
        "Llama 2", "llama", 32000, 278, 60, ("meta-llama/Llama-2-7b-hf",), ("meta-llama/Llama-2-7b-chat-hf",)
    ),
    _Family("Llama 2", "llama", 32000, 278, 6, ("TinyLlama/TinyLlama-1.1B-Chat-v1.0",)),
    _Family(
        "Qwen2",
        "qwen2",
        151936,
        279,
        1.4,
        *_instruct("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-Coder-0.5B", "Qwen/Qwen2-0.5B"),
    ),
    _Family("Qwen3", "qwen3", 151936, 279, 3.5, ("Qwen/Qwen3-0.6B-Base",), ("Qwen/Qwen3-0.6B",)),
    _Family("Mistral", "mistral", 32768, 1040, 100, ("mistralai/Mistral-7B-Instruct-v0.3",)),
    _Family("GPT-2", "gpt2", 50257, 262, 0.12, ("distilbert/distilgpt2",)),
    _Family("OPT", "opt", 50272, 5, 0.3, ("facebook/opt-125m",)),
]
# Each list is in the order of the acceptance lengths that have been published for few rows.
_QWEN3 = ("enable_thinking", 0)
_LLAMA_3 = ("start_header_id", 131072)
_TRAINED = [
    _Trained("Qwen3-1.7B", "Qwen3", 2048, 28, *_QWEN3, ("AngelSlim/Qwen3-1.7B_eagle3",)),
    _Trained(
        "Qwen3-4B",
        "Qwen3",
        2560,
        36,
        *_QWEN3,
        ("deepseek-ai/dspark_qwen3_4b_block7", "z-lab/Qwen3-4B-DFlash-b16"),
    ),
    _Trained(
        "Qwen3-8B",
        "Qwen3",
        4096,
        36,
        *_QWEN3,
        ("deepseek-ai/dspark_qwen3_8b_block7", "JetSpec/jetspec-qwen3-8b", "z-lab/Qwen3-8B-DFlash-b16"),
    ),
    _Trained("Qwen3-14B", "Qwen3", 5120, 40, *_QWEN3, ("deepseek-ai/dspark_qwen3_14b_block7",)),
    _Trained(
        "Llama-3.1-8B-Instruct",
        "Llama 3",
        4096,
        32,
        *_LLAMA_3,
        ("z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"),
    ),
    _Trained(
        "Llama-3.3-70B-Instruct", "Llama 3", 8192, 80, *_LLAMA_3, ("yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",)
    ),
]
_PADDING = 1024
# From this many billions of parameters on, SmolLM2-135M is at most a seventh of a target.
_LEAST_FOR_ANY = 1.0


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
    size = _billions(config)
    chats = _chats(config, tokenizer)
    probe = config.model_type.removesuffix("_moe"), tokenizer.encode("of the", add_special_tokens=False)[-1:]
    families = [
        family
        for family in _FAMILIES
        if (family.model_type, [family.the]) == probe
        and abs(family.vocabulary - config.vocabulary) < _PADDING
    ]
    for trained in _TRAINED if families and chats else ():
        if (
            (trained.family, trained.hidden, trained.layers)
            == (families[0].name, config.hidden, len(config.layers))
            and trained.in_template in str(tokenizer.chat_template)
            and config.context >= trained.least_context
        ):
            reason = f"the model has the sizes, the tokenizer and the chat template of {trained.target}"
            yield from (Candidate(name, reason) for name in trained.drafters)
    for family in (each for each in families if size >= each.least):
        reason = f"the model has the architecture and the tokenizer of {family.name}"
        names = family.chat if chats and family.chat else family.base
        yield from (
            Candidate(name, reason) for name in sorted(names, key=lambda name: -_likeness(name, own_name))
        )
    if size >= _LEAST_FOR_ANY:
        yield Candidate(_SMOLLM2[chats][0], "it can draft for any model, and no closer one is at hand")
