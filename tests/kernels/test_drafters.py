"""The drafters that lay out batches of their own for the Triton kernels, through graphs."""

import torch

from specfast import Tree
from tests import tiny
from tests.drafters import oracle, test_gemma4_assistant


def test_a_recurrent_draft_models_children(open_engine, tmp_path):
    shape = tiny.RECURRENT["qwen3.5"] | {
        "vocab_size": oracle.VOCABULARY,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 8,
    }
    folder = tiny.save_model(tmp_path, tokenizer=None, **shape)
    model = oracle.load_target(folder)

    def expected(text, _):
        return lambda path: model(torch.tensor([text + path])).logits[0, -1]

    engine = open_engine(folder, draft=folder, dtype="float32", max_context=64, max_batch=1)
    accepted, deepest = oracle.check(engine, expected, 3, 2, oracle.PROMPT[:3])
    assert (accepted, deepest) == (6, 2)


def test_the_children_of_gemma_4s_assistant(open_engine, tmp_path):
    target, folder = test_gemma4_assistant.save_pair(tmp_path, "E")
    engine = open_engine(target, draft=folder, dtype="float32", max_context=64, max_batch=1)
    expected = test_gemma4_assistant.oracle_of(target, folder)
    assert oracle.check(engine, expected, Tree(5), 2, oracle.PROMPT[:22])[1] > 0
