import math

import torch

from specfast.backends.state import Step
from specfast.drafters.base import Draft, root_row

CPU = torch.device("cpu")


def count(rows):
    return torch.tensor([rows])


def poisoned(*shape):
    return torch.full(shape, math.nan)


def tree_rows(parents, base, lane=0):
    rows = Draft(parents, []).rows(root_row(0, base, base + 1))
    return [row._replace(lane=lane) for row in rows]


def random_parents(nodes):
    return [int(torch.randint(max(0, node - 4), node, ())) for node in range(1, nodes)]


def make_step(outputs, others=(), max_rows=None, lanes=2):
    step = Step(max_rows or len(outputs) + len(others), lanes, CPU)
    step.write(outputs, others)
    return step
