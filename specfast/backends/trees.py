"""The tensors in which the op `grow` builds a round's draft trees, without the host."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from specfast.backends.state import NODES, ForwardBatch

BRANCHES = 8  # A drafter offers this many children for a node.
LONGEST_MATCH = 21  # Longer n-gram matches count as this long.
MIN_PROBABILITY = 0.01  # A planned tree has no less likely node.
# The trees that are not planned turn logits into probabilities with these, and so does a new planner.
SHARPNESS = 1.0
MISS_LOGIT = -3.0
MISS_STEPS = 256  # A Shape has whole numbers, of which so many make a logit of 1.


class Growth(IntEnum):
    PLANNED = 0  # It takes the nodes, and the drafter's rows, that gain more than their cost.
    LIKELIEST = 1  # It takes the likeliest nodes, as many as it may.
    CHAIN = 2  # It takes the drafter's best candidate, or the guess, at each depth.


class Shape(NamedTuple):
    """The bounds of one request's tree. The host uploads them, and `grow` keeps the last four up to date."""

    growth: int = Growth.CHAIN
    nodes: int = 0  # The target verifies at most this many beside the root.
    depth: int = 0
    guess_start: int = 0  # The host's guess is a chain of `guess_length` tokens in DraftTrees.guesses.
    guess_length: int = 0
    match: int = 0  # The guess follows an n-gram match of this length. With 0, it is a drafter's own.
    width: int = 0  # The drafter expands at most this many nodes in a pass.
    draft_base: int = 0  # The root has this position in the drafter's cache.
    block: int = 0  # With 1, ranking i holds the children of every node at depth i.
    ranked_depth: int = 0  # The drafter expands no node of this depth.
    most_passes: int = 0  # The drafter runs at most this many passes for the tree.
    miss: int = round(MISS_LOGIT * MISS_STEPS)  # The logit of "none of the candidates", in MISS_STEPS.
    ranked: int = 0  # The tree's number of rankings, which are top-k lists. The root's is the first.
    fresh: int = 0  # The number of rankings in DraftTrees.tokens and scores that are not yet merged.
    first: int = 0  # The row of the first fresh ranking in DraftTrees.tokens and scores.
    passes: int = 0


# What `grow` knows of one tree. The nodes are sorted by probability, so parents come first.
TREE = np.dtype(
    [
        ("ancestors", "u8", NODES),
        ("tokens", "i4", NODES),
        ("depths", "i4", NODES),
        # The path to the node is accepted with this probability. It is 0 beyond `size`.
        ("probabilities", "f4", NODES),
        ("rankings", "i4", NODES),  # The node's children have this ranking, or -1.
        ("parent_rankings", "i4", NODES),
        ("queued", "i4", NODES),  # The node has this place among those that could be expanded, or -1.
        # A ranking's index is also its node's in the drafter's cache. That node is known by its key, which
        # is its token * NODES + its parent's ranking.
        ("keys", "i8", NODES),
        ("draft_ancestors", "u8", NODES),
        ("candidates", "i4", (NODES, BRANCHES)),
        ("logits", "f4", (NODES, BRANCHES)),  # The best one's is subtracted.
        ("pass_rows", "i4", NODES),  # The tree has this many rows in each of the drafter's later passes.
        ("size", "i4"),
        ("selected", "i4"),  # The target verifies this many nodes beside the root.
        ("expected", "f4"),  # The selected nodes should give this many tokens.
        ("wanted", "i4"),  # The next pass should expand this many queued nodes.
        ("surplus", "f4"),  # The wanted nodes should gain this many tokens more than their rows cost.
        ("first", "i4"),  # The tree's rows start here in the batch that was last laid out.
    ]
)

# The planner uploads this for its trees. Costs are in tokens of one request.
COST_TABLE = np.dtype(
    [
        ("nodes", "f4", NODES),  # Verifying 0, 1, ... nodes costs this.
        ("expansions", "f4", NODES),  # Expanding 0, 1, ... nodes in a pass that runs anyway costs this.
        ("draft_pass", "f4"),
        ("sharpness", "f4"),
        ("child_weight", "f4"),  # The weight of each entry of child_probabilities.
        ("child_probabilities", "f4", NODES),  # Recent expansions found children with these probabilities.
        # By the length of its n-gram match: the probability that a guess is right.
        ("continues", "f4", LONGEST_MATCH + 1),
        # By the length of its n-gram match: the probability that it is right whatever the drafter ranks.
        ("copies", "f4", LONGEST_MATCH + 1),
    ]
)


class DraftTrees:
    """Has a tree for each output row of `plain`, which is the target's batch as it would be with no draft."""

    def __init__(self, batch: ForwardBatch) -> None:
        device = batch.table.device
        slots = batch.max_batch
        self.plain = ForwardBatch(batch.max_rows, slots, device)
        self.shapes = torch.zeros(slots, len(Shape._fields), dtype=torch.int32, device=device)
        self.guesses = torch.zeros(slots * NODES, dtype=torch.int32, device=device)
        self.costs = torch.zeros(COST_TABLE.itemsize // 4, dtype=torch.float32, device=device)
        # The op `propose` leaves a drafter's candidates for each output row of its pass here.
        self.tokens = torch.zeros(batch.max_outputs, BRANCHES, dtype=torch.int64, device=device)
        self.scores = torch.zeros(batch.max_outputs, BRANCHES, dtype=torch.float32, device=device)
        self.state = torch.zeros(slots, TREE.itemsize // 4, dtype=torch.int32, device=device)
