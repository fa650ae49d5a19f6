"""The two classes that a kind of drafter fills in: one for all requests, and one for each request.

A drafter either proposes a chain on the host, or leaves top-k lists on the device, where the op `grow`
makes a tree of them. Both speak in the target's token ids, unless the drafter has a tokenizer of its
own. A drafter cannot change the text. It only changes how many tokens a round gains.
"""

import math
from collections.abc import Sequence

from specfast.drafters.host_trees import TreeTranslator
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState


class Proposer:
    """Proposes tokens for one request. It overrides `guess`, or `begin` and `first_pass`."""

    # The first pass of a round takes this many rows if the drafter has caught up. With 0, it runs no pass.
    first_pass_rows = 0
    translator: TreeTranslator | None = None  # With one, the proposer drafts in another tokenizer's tokens.

    def __init__(self, request: RequestState) -> None:
        self.request = request

    def guess(self, length: int) -> list[int]:
        """Returns at most `length` tokens that may follow the request's, found on the host."""
        return []

    def sync(self) -> None:
        """Takes note of the request's new tokens. It is called before a round in which it may draft."""

    @property
    def pending_rows(self) -> int:
        """The rows that the first pass would take now, with the tokens that the drafter has not read."""
        return self.first_pass_rows

    def prefill_chunk(self, rows: int) -> SequenceInput | None:
        """Returns the next `rows` tokens to read, if the drafter is further behind than that."""
        return None

    def begin(self, depth: int, rows: float = math.inf) -> int:
        """Starts a tree whose first pass may take `rows` rows. Returns the depth that it can reach.

        That is 0 if its pool is full, as it can be where requests share more pages of the target's.
        """
        return depth

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        """Returns the input that gives the root's top-k list. Later passes expand at most `nodes` nodes."""
        raise NotImplementedError

    def ends_chain(self, row: int, drafted: int) -> bool:
        """Decides under an acceptance head whether the token just proposed in this row ends the chain."""
        return False

    def advance(self, top_ks: Sequence[int]) -> None:
        """Ends a round in which its passes ran.

        `top_ks` has, for the root and each accepted node, its place among the nodes that the passes have
        read. That is the index of its top-k list, or -1 if it has none.
        """

    def release(self) -> None:
        """Frees the request's pages. After a preemption the proposer is used again."""


class Speculator:
    """Holds what all requests share, such as weights and a pool. Only `proposer` has no default."""

    runner: ModelRunner | None = None  # An autoregressive drafter runs all its passes with this.
    draft_model: ModelRunner | None = None  # A language model with the target's tokenizer has it here too.
    block_size = 0  # A block drafter's first pass covers this many depths.
    bytes_per_pass = 0  # The planner's prior for the cost of a pass follows from the weights it reads.
    bytes_per_expansion = 0  # A block drafter reads this much to score a node's children, if it does.
    guess_seconds = 0.0  # Guessing on the host has taken this long in all.
    extends_target_pages = False  # The target's passes fill a cache of its own, under their page numbers.
    samples = False  # This says that its chains are drawn by the `propose` op, as rejection sampling needs.

    @property
    def single_pass(self) -> bool:
        """Whether one pass gives a top-k list for each depth, which all nodes of that depth share."""
        return bool(self.block_size and not self.bytes_per_expansion)

    def proposer(self, request: RequestState, block_table: BlockTable) -> Proposer:
        """Returns the proposer for a new request. `block_table` is the request's in the target's pool."""
        raise NotImplementedError

    def run(self, inputs: list[SequenceInput]) -> int:
        """Runs a first pass or a prefill chunk. Returns its rows.

        It leaves the candidates of the inputs' output rows in the target's `trees`, in their order.
        """
        assert self.runner, "a drafter with passes needs a runner, or a run method of its own"
        return self.runner.run(inputs)

    def expand(self, rows: int) -> None:
        """Runs a later pass over the rows that `grow` has laid out."""
        assert self.runner
        self.runner.expand(rows)

    def warm_up(self) -> None:
        """Compiles and captures every pass."""
        if self.runner:
            self.runner.warm_up()

    def close(self) -> None:
        """Drops all that it holds. Its captured passes refer back to it, so they would outlive the engine."""
        vars(self).clear()
