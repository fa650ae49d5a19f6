"""Trains an acceptance head on the target's answers to some prompts."""

import math
from typing import NamedTuple

import torch

from specfast.checkpoint.acceptance_head import Head
from specfast.engine.core import EngineCore
from specfast.errors import CapacityError, ModelError, PromptError, SettingError
from specfast.text.prompt_files import Conversation
from specfast.training import fit
from specfast.training.labels import Examples, examples
from specfast.utils import machine
from specfast.utils.progress import with_progress

_DRAWS = 4  # An answer is used this often if memory allows, which costs only the draft model's passes.
_HELD_OUT = 10  # One prompt in this many is held out.


class Score(NamedTuple):
    examples: int
    held_out_examples: int
    held_out_loss: float
    constant_loss: float  # This is the loss of the best head that ignores its input.


def _joined(parts: list[Examples]) -> Examples:
    joined = Examples(*map(torch.cat, zip(*parts, strict=True)))
    if not len(joined.probabilities):
        raise PromptError("the answers are too short to learn from: give more prompts")
    return joined


def train(
    engine: EngineCore,
    conversations: list[Conversation],
    *,
    max_new_tokens: int,
    temperature: float,
    layers: int,
    epochs: int,
    seed: int,
) -> tuple[Head, Score]:
    draft = engine.speculator.draft_model if engine.speculator else None
    if draft is None:
        raise SettingError("a head is trained for a draft model of the target's kind: name one with --draft")
    prompts = []
    context = draft.decoder.context
    for conversation in conversations:
        try:
            prompts.append(engine.encoder.encode(conversation.prompt([], engine.text_tokenizer), {}, room=1))
        except PromptError as error:
            raise PromptError(f"{conversation.place}: {error}") from error
        if len(prompts[-1]) >= context:
            raise PromptError(
                f"{conversation.place}: {len(prompts[-1])} tokens fill the draft model's context of {context}"
            )
    one_draw = (
        len(prompts) * min(max_new_tokens, context) * draft.decoder.config.hidden * torch.bfloat16.itemsize
    )
    free = machine.free_memory(torch.device("cpu"))
    draws = min(free // (4 * one_draw), _DRAWS)  # Joining the examples takes a copy.
    if draws < 1:
        raise CapacityError(
            f"the examples need {4 * one_draw / 1e9:.1f} GB: lower --max-samples or --max-new-tokens"
        )

    random = torch.Generator().manual_seed(seed)
    made = []
    for index in with_progress(torch.randperm(len(prompts), generator=random).tolist(), what="labelling"):
        prompt = prompts[index]
        length = min(max_new_tokens, context - len(prompt))
        answer = engine.generate(
            prompt, max_new_tokens=length, temperature=temperature, seed=(seed + index) % 2**64
        )
        made.append(
            examples(
                engine.target.runner,
                draft,
                prompt + answer.token_ids,
                len(prompt),
                temperature,
                draws,
                random,
            )
        )
        if not all(part.isfinite().all() for part in made[-1]):
            raise ModelError("the draft model gives NaN or infinite values: try --dtype float32")
    split = max(len(made) // _HELD_OUT, 1)
    held_out = _joined(made[:split])
    training = _joined(made[split:])
    head = fit.fit(training, layers, epochs, draft.decoder.backend.device, random)
    losses = [fit.loss(candidate, held_out) for candidate in (head, fit.constant(training))]
    if not math.isfinite(losses[0]):
        raise SettingError("the training diverged: lower --layers")
    return head, Score(len(training.probabilities), len(held_out.probabilities), *losses)
