"""Row invariance at real sizes, in float32, which hides no bit of a sum."""

import random

import pytest
import torch

from specfast.backends.formats import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT4, INT8
from specfast.backends.state import write
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.tree import committed_rows, root_row, tree_rows
from tests import tiny
from tests.backends import test_imported

# The interpreter runs the same tests at toy sizes, so that a GPU's time is not spent on mistakes in them.
SIZES = {
    "cuda": {"channels": 4096, "rows": (1, 17, 33, 65, 512), "repeats": 100, "context": 2000, "shrink": 1},
    "cpu": {"channels": 64, "rows": (1, 17), "repeats": 1, "context": 40, "shrink": 64},
}
FORMATS = {
    "bfloat16": BFLOAT16,
    "int4": INT4,
    "int8": INT8,
    "float16": FLOAT16,
    **{name: test_imported.FORMATS[name] for name in ("nf4", "gptq", "q4_k", "fp8")},
    "float32": FLOAT32,
}


@pytest.mark.parametrize(("columns", "parts"), [(4096, 1), (14336, 1), (4096, 2), (14336, 2)])
@pytest.mark.parametrize("name", FORMATS)
def test_a_rows_sums_are_the_same_bits_in_any_company_every_time(device, name, columns, parts):
    from specfast.backends.triton.backend import TritonBackend

    size, format = SIZES[device], FORMATS[name]
    channels, columns = size["channels"], columns // size["shrink"] // 64 * 64
    backend = TritonBackend(
        torch.device(device), format.dtype if format in FLOATS.values() else torch.bfloat16, None
    )
    torch.manual_seed(0)
    if format.imported:
        sources = test_imported.sources(format, parts, channels, columns)
    else:
        sources = list(torch.randn(parts, channels, columns, device=device) / columns**0.5)
    weight = backend.pack(sources, format)
    x = torch.randn(size["rows"][-1], columns, device=device).to(backend.dtype)

    def linear(rows):
        out = torch.full((rows, channels), torch.nan, device=device)
        backend.linear(x[-rows:], weight, out, counts[rows], "relu" if parts == 2 else "none")
        return out

    counts = {rows: torch.tensor([rows], device=device) for rows in size["rows"]}
    whole = linear(len(x))
    gate, *up = (x.float() @ source[:].to(device).T for source in sources)
    expected = gate.relu() * up[0] if up else gate
    assert (whole - expected).norm() < (0.2 if format == INT4 else 0.02) * expected.norm()
    for rows in size["rows"]:
        assert not sum((linear(rows) != whole[-rows:]).sum() for _ in range(size["repeats"])), rows


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_logits_of_a_wide_model_are_the_same_bits_by_every_route(device, open_engine, tmp_path, quantize):
    size = SIZES[device]
    start, shrink, rng = size["context"], size["shrink"], random.Random(0)
    shape = {
        "hidden_size": 4096 // shrink,
        "intermediate_size": 14336 // shrink,
        "max_position_embeddings": 4096,
    }
    shape |= {"num_attention_heads": max(32 // shrink, 4), "num_key_value_heads": max(8 // shrink, 1)}
    # With larger weights, each query would see one key, and hide the order of the sum.
    with torch.device(device):
        model = tiny.save_model(
            tmp_path, 0, None, torch.bfloat16, std=0.02, **shape, head_dim=max(128 // shrink, 16)
        )
    target = open_engine(
        model, draft=None, quantize=quantize, prefix_cache=False, max_context=start + 64, max_batch=1
    ).target
    tokens, table = rng.choices(range(267), k=start + 5), BlockTable()

    def logits(rows, computed):
        table.num_computed = computed
        target.runner.run([SequenceInput.of(table, tokens, rows)])
        return target.decoder.logits[: len(rows)].clone()

    in_a_prompt = logits(committed_rows(tokens, start, start + 5), 0)
    # The last tokens of the context are computed again, one by one.
    alone = torch.cat([logits(committed_rows(tokens, at, at + 1), at) for at in range(start - 3, start + 5)])
    assert in_a_prompt.isfinite().all() and torch.equal(alone[3:], in_a_prompt)
    for siblings in (1, 6, 14) if device == "cuda" else (1,):
        parents, drafts, path = [], [], [0]
        for token in tokens[start + 1 :]:
            parents += [path[-1]] * (siblings + 1)
            drafts += [*rng.choices(range(267), k=siblings), token]
            path.append(len(drafts))
        write(target.decoder.batch.drafts[0], drafts, start=1)
        assert torch.equal(
            logits(tree_rows(root_row(tokens[start], start, 0), parents), start)[path], in_a_prompt
        )
