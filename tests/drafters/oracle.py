"""Holds the rankings in an engine's trees against another implementation of the same drafter.

An oracle takes a text and the length of the block, and returns a function from a drafted path to the logits
of the next token, in the target's vocabulary.
"""

import math

import torch
from transformers import AutoModelForCausalLM

from specfast.backends.trees import BRANCHES, TREE
from tests import tiny

VOCABULARY, HIDDEN, LAYERS = 24, 48, 5  # With so few tokens, even a random drafter is sometimes right.
PROMPT = [(index * index + 3) % VOCABULARY for index in range(110)]  # longer than a pass
BIAS = 9.0 * (torch.arange(VOCABULARY) % 3 == 0)  # It narrows the choice further.


def save_target(folder):
    shape = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    return tiny.save_model(folder, tokenizer=None, **shape)


def load_target(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def features(target, text, numbers):
    states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
    return torch.cat([states[number][0] for number in numbers], -1)


def in_targets_ids(logits, offsets):
    if offsets is None:
        return logits
    return torch.full((VOCABULARY,), -math.inf).index_copy(0, torch.arange(len(logits)) + offsets, logits)


def reduced_vocabulary():
    """Returns d2t and t2d."""
    known = torch.arange(VOCABULARY) % 3 != 1
    return known.nonzero()[:, 0] - torch.arange(known.sum()), known


@torch.no_grad()
def check(engine, oracle, speculate, rounds=6, prompt=PROMPT):
    """Compares each ranked node's candidates. Returns the accepted tokens and the deepest such node."""
    text, deepest, accepted = list(prompt), 0, 0
    engine.target.backend.queue.asynchronous = False  # Each chunk then comes before the next round.
    stream = engine.stream(
        prompt,
        max_new_tokens=150,
        ignore_eos=True,
        speculate=speculate,
        logit_bias=dict(enumerate(BIAS.tolist())),
    )
    text += next(stream).token_ids
    for _ in range(rounds):
        chunk, tree = next(stream), engine.target.trees.state[:1].cpu().numpy().view(TREE)[0, 0]
        logits_after = oracle(text, speculate if isinstance(speculate, int) else engine.speculator.block_size)
        for node in range(tree["size"]):
            if (ranking := tree["rankings"][node]) >= 0:
                path = [
                    int(tree["tokens"][n])
                    for n in range(1, node + 1)
                    if int(tree["ancestors"][node]) >> n & 1
                ]
                best, tokens = (logits_after(path) + BIAS).topk(BRANCHES)
                torch.testing.assert_close(
                    torch.tensor(tree["logits"][ranking]), best - best[0], atol=3e-4, rtol=0
                )
                assert (
                    tree["candidates"][ranking][best > -math.inf].tolist()
                    == tokens[best > -math.inf].tolist()
                )
                deepest = max(deepest, len(path))
        text, accepted = text + chunk.token_ids, accepted + sum(chunk.from_draft)
    stream.close()
    return accepted, deepest
