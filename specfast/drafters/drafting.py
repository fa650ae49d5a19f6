"""Launches the drafting of a round: the drafter's passes, and the op that grows the trees between them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from specfast.backends.base import Backend
from specfast.backends.state import NODES, ForwardBatch, Sampler
from specfast.backends.trees import COST_TABLE, MISS_LOGIT, MISS_STEPS, TREE, DraftTrees, Growth, Shape
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.host_trees import Bounds, TreeTranslator, constrain, top_ks_along
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Verified
from specfast.runtime.timeline import Timeline
from specfast.text.constraint import Constraint

_NO_TREE = Shape()


@dataclass(slots=True)
class Draft:
    """Says what one request drafts in a round. The device fills these bounds in."""

    growth: Growth
    nodes: int  # The most nodes that the target verifies, beside the root.
    depth: int  # The most tokens on any path.
    guess: Sequence[int] = ()  # A chain from the host: an n-gram draft, or that of `Proposer.guess`.
    match: int = 0  # The length of the n-gram match that this chain follows, or 0 for a proposer's.
    proposer: Proposer | None = None  # Set if the drafter's passes run. The other fields are about those.
    reach: int = 0  # The depth that the proposer can reach.
    passes: int = 1  # The most passes of the drafter.
    width: int = 1  # The most rows in each pass but the first.
    has_head: bool = False  # Whether an acceptance head decides after each pass if the chain goes on.
    miss_logit: float = MISS_LOGIT  # The weight of the case that none of the proposer's candidates is right.
    # The keys (as in a TREE) of the nodes that a drafter with its own tokenizer has expanded. They are kept
    # here because the planner may read them after the translator has gone on to the next round.
    keys: list[int] | None = None

    @property
    def translator(self) -> TreeTranslator | None:
        return self.proposer.translator if self.proposer else None

    def drafters_tokens(self, tokens: Sequence[int]) -> Sequence[int]:
        """Converts the target's tokens to those that the tree grows in, if the drafter has its own."""
        return self.translator.to_drafter.convert(tokens) if self.translator and tokens else tokens

    def drafters_path(self, verified: Verified) -> tuple[Sequence[int], Sequence[int]]:
        """Returns a round's tokens as the drafter's, and the index of the top-k list for each, or -1."""
        if self.keys is None:
            return verified.tokens, verified.rankings
        tokens = self.drafters_tokens([token for token in verified.tokens if token >= 0])
        return tokens, top_ks_along(tokens, self.keys)


class Drafting:
    def __init__(
        self,
        backend: Backend,
        trees: DraftTrees,
        batch: ForwardBatch,
        sampler: Sampler,
        speculator: Speculator | None,
    ) -> None:
        self._queue = backend.queue
        self._trees = trees
        self._sampler = sampler
        self._speculator = speculator or Speculator()
        if self._speculator.samples:
            sampler.allocate_proposals(batch.max_outputs)
        self._grows = {
            last: backend.capture(partial(backend.grow, trees, batch, sampler, last))
            for last in (False, True)
        }

    def _grow(self, last: bool) -> None:
        """Adds the last pass's candidates to the trees. Lays out the target's pass, or the drafter's next."""
        self._queue.flush()
        self._grows[last]()

    def launch(
        self, drafts: Sequence[Draft | None], constraints: Mapping[int, Constraint], timeline: Timeline
    ) -> dict[int, bytes]:
        """Turns the staged plain batch into the target's, with a draft for each of its outputs.

        Nothing here waits for the device, unless a draft has a head, a translator or a constraint.
        `constraints` is by the index of the draft. Returns the mask of each row that has a constraint.
        """
        growing = {index: draft for index, draft in enumerate(drafts) if draft and draft.proposer}
        rewrites = bool(constraints) or any(draft.translator for draft in growing.values())
        first_passes = {
            index: draft.proposer.first_pass(draft.reach, min((draft.passes - 1) * draft.width, NODES - 1))
            for index, draft in growing.items()
            if draft.proposer
        }
        self._upload_shapes(drafts, first_passes)
        self._place_proposals(growing.values())
        if not growing:
            self._grow(last=not rewrites)
        passes = 0
        while growing:
            if passes == 0:
                rows = self._speculator.run(list(first_passes.values()))
            else:
                rows = sum(draft.width for draft in growing.values())
                self._speculator.expand(rows)
            passes += 1
            if any(draft.has_head for draft in growing.values()):
                growing = self._ask_heads(growing, first_passes, passes)
            growing = {index: draft for index, draft in growing.items() if draft.passes > passes}
            self._grow(last=not growing and not rewrites)
            if timeline.timed:
                timeline.end("draft pass", rows)
        return self._rewrite(drafts, constraints, passes) if rewrites else {}

    def _place_proposals(self, drafts: Iterable[Draft]) -> None:
        """Gives each chain that is drawn for rejection sampling room for the drafter's distributions."""
        nodes = {
            draft.proposer.request.req_index: 1 + draft.nodes
            for draft in drafts
            if draft.proposer and draft.proposer.request.settings.acceptance == "rejection"
        }
        if nodes and self._speculator.samples:
            self._queue.upload(self._sampler.proposal_addresses, self._sampler.place_proposals(nodes))

    def _ask_heads(
        self, growing: dict[int, Draft], first_passes: dict[int, SequenceInput], passes: int
    ) -> dict[int, Draft]:
        """Waits for the last pass, and ends each chain whose head says so. Returns the other drafts."""
        if passes == 1:
            rows = {index: first_pass.first for index, first_pass in first_passes.items()}
        else:
            (state,) = self._queue.download(self._trees.state)()
            rows = dict(enumerate(state.view(TREE)["first"][:, 0].tolist()))
        going_on = {}
        for index, draft in growing.items():
            if draft.has_head and draft.proposer and draft.proposer.ends_chain(rows[index], passes):
                field = index * len(Shape._fields) + Shape._fields.index("ranked_depth")
                self._queue.upload(self._trees.shapes, [0], start=field)
            else:
                going_on[index] = draft
        return going_on

    def _rewrite(
        self, drafts: Sequence[Draft | None], constraints: Mapping[int, Constraint], passes: int
    ) -> dict[int, bytes]:
        """Has the host translate and constrain the finished trees, and then lays out the target's pass."""
        words, table = self._queue.download(self._trees.state[: len(drafts)], self._trees.costs)()
        node_costs = table.view(COST_TABLE)[0]["nodes"]
        masks: dict[int, bytes] = {}
        first = 0
        for index, (draft, tree) in enumerate(zip(drafts, words.view(TREE)[:, 0], strict=True)):
            if draft and draft.nodes:
                bounds = Bounds(
                    draft.nodes, draft.depth, node_costs if draft.growth == Growth.PLANNED else None
                )
                if draft.translator:
                    draft.translator.translate(tree, passes, bounds)
                    draft.keys = draft.translator.keys
                if index in constraints:
                    masks.update(enumerate(constrain(tree, constraints[index], bounds), start=first))
            elif index in constraints:
                masks[first] = constraints[index].mask()
            first += 1 + int(tree["selected"])
        self._queue.upload(self._trees.state, words.ravel())
        self._grow(last=True)
        return masks

    def _upload_shapes(self, drafts: Sequence[Draft | None], first_passes: dict[int, SequenceInput]) -> None:
        shapes: list[int] = []
        guesses: list[int] = []
        first = 0
        for index, draft in enumerate(drafts):
            if not draft or not draft.nodes:
                shapes += _NO_TREE
                continue
            first_pass = first_passes.get(index)
            top_ks = (len(first_pass.outputs) if self._speculator.single_pass else 1) if first_pass else 0
            guess = draft.drafters_tokens(draft.guess)[: draft.depth]
            shapes += Shape(
                growth=draft.growth,
                nodes=draft.nodes,
                depth=draft.depth,
                guess_start=len(guesses),
                guess_length=len(guess),
                match=draft.match,
                width=draft.width,
                draft_base=first_pass.stop if first_pass else 0,
                block=self._speculator.single_pass,
                ranked_depth=draft.reach,
                most_passes=draft.passes,
                miss=int(draft.miss_logit * MISS_STEPS),
                ranked=top_ks,
                fresh=top_ks,
                first=first,
            )
            guesses += guess
            first += top_ks
        self._queue.upload(self._trees.shapes, shapes)
        self._queue.upload(self._trees.guesses, guesses)

    def warm_up(self) -> None:
        self._queue.upload(self._trees.plain.table, [0, 0])
        self._grow(last=False)
        self._grow(last=True)
