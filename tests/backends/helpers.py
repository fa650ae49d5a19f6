import math

import pytest
import torch

from specfast.backends.state import ForwardBatch
from specfast.runtime import tree
from tests.tiny import INSTRUCTION_SETS

CPU = torch.device("cpu")
GPU = pytest.param("gpu-bfloat16", marks=pytest.mark.gpu)
INTERPRETED = [
    pytest.param("interpreter-float32", marks=pytest.mark.slow),
    pytest.param("interpreter-bfloat16", marks=pytest.mark.slow),
]
TUNED = [*INSTRUCTION_SETS, *INTERPRETED, GPU]
ONE_DTYPE = [*INSTRUCTION_SETS, INTERPRETED[0], GPU]  # float32 shows a wrong index best
in_one_dtype = pytest.mark.parametrize("backend", [*ONE_DTYPE, "reference"], indirect=True)


def rounded(backend, x):
    """Rounds to the type of the back end's activations, and returns float32."""
    return x.to(backend.dtype).float()


def activations(backend, *shape):
    return rounded(backend, torch.randn(shape))


def one_rounding(backend):
    """The tolerance for a float32 result that is rounded to the back end's activations."""
    return {"rtol": 1e-5 + torch.finfo(backend.dtype).eps / 2, "atol": 1e-5}


def count(rows):
    return torch.tensor([rows])


def poisoned(*shape):
    return torch.full(shape, math.nan)


def tree_rows(parents, base, req_index=0):
    return tree.tree_rows(tree.root_row(0, base, base + 1, req_index), parents)


def random_parents(nodes):
    return [int(torch.randint(max(0, node - 4), node, ())) for node in range(1, nodes)]


def make_batch(outputs, others=(), max_rows=None, max_batch=2):
    batch = ForwardBatch(max_rows or len(outputs) + len(others), max_batch, CPU)
    batch.write(outputs, others)
    return batch
