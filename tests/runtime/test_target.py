"""What the target keeps for a drafter."""

import pytest
import torch
from transformers import LlamaForCausalLM

from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from tests import tiny


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_aux_hidden_states_are_those_of_transformers(target, backend):
    model, tokens, kept = (
        tiny.core(target, dtype="float32", device="cpu", backend=backend).target,
        [*range(30)],
        {},
    )
    model.keep_aux_hidden_states([0, 1, 2], kept.update)
    model.aux_runner.run([SequenceInput(BlockTable(), tokens, [], 0, len(tokens))])
    with torch.no_grad():
        expected = LlamaForCausalLM.from_pretrained(target)(torch.tensor([tokens]), output_hidden_states=True)
    for number, states in enumerate(expected.hidden_states):
        torch.testing.assert_close(kept[number][:30], states[0], rtol=0, atol=2e-4)
