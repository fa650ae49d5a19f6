"""Drafts with Gemma 4's assistant, whose layers have only queries and attend to the target's own KV cache.

Its input pairs a token with the hidden state that predicted it: the target's for the root, and for any other
node its parent's output. No node leaves keys or values, so all of them attend from the root's position.

The assistants of the E models can rank clusters of tokens first, and compute only the best clusters' logits.
Here the whole head runs. It gives those tokens the same logits, and is at most a sixth of the target's head.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.state import PAGE, ForwardBatch, HiddenCache, table_of
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import GgufFiles
from specfast.checkpoint.gguf.search import mtp_file
from specfast.checkpoint.tensors import StoredTensor
from specfast.drafters.base import Proposer
from specfast.drafters.kinds.trained import (
    NEUTRAL,
    TrainedConfig,
    TrainedDrafter,
    TrainedSpec,
    TrainedWeights,
    check_sizes,
    flattened,
)
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.loader.packing import bytes_read
from specfast.models.families import FAMILIES
from specfast.models.families.common import layer_count
from specfast.models.families.gemma4 import gemma4_decoder
from specfast.models.families.gemma4_assistant import MODEL_TYPES
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.base import Workspace
from specfast.models.rope import Rope
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader
from specfast.models.weights import HEAD, read_layers
from specfast.runtime.block_table import BlockTable
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import pages_for
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Target
from specfast.runtime.tree import root_row

_TARGET_TYPES = "gemma4", "gemma4_unified"
_EMBEDDING = "embed_tokens.weight"
_NEUTRAL = {
    **FAMILIES["gemma4"].neutral,
    **NEUTRAL,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
}


@dataclass(frozen=True)
class AssistantWeights(TrainedWeights[M, N]):
    post_projection: M  # This turns a node's last hidden state into one of the target's width.


@dataclass(frozen=True)
class AssistantSpec(TrainedSpec[TrainedConfig]):
    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Its own embedding is never looked up, and only serves as the head if the two are tied."""
        ignored = "masked_embedding.", *self.config.decoder.names.ignored
        found = {
            name.removeprefix("model."): tensors[name] for name in tensors if not name.startswith(ignored)
        }
        if (embedding := found.pop(_EMBEDDING, None)) and self.config.decoder.tied:
            found[HEAD] = embedding
        return found

    def read(self, reader: WeightReader) -> AssistantWeights[StoredMatrix, StoredNorm]:
        decoder = self.config.decoder
        post_projection = reader.tensor("post_projection.weight", self.config.target.hidden, decoder.hidden)
        return AssistantWeights(
            *read_layers(decoder, reader),
            embedding=None,
            head=reader.matrix(reader.tensor(HEAD, decoder.vocabulary, decoder.hidden)),
            fc=self.fc(reader, states=2, name="pre_projection"),
            post_projection=reader.matrix(post_projection),
        )


def assistant_beside(loader: Loader) -> Path | None:
    """Finds the file `mtp-*.gguf` that is named after the GGUF file of a Gemma 4."""
    if isinstance(loader.files, GgufFiles) and loader.config.model_type in _TARGET_TYPES:
        return mtp_file(loader.files.weights()[0])
    return None


@register(lambda config: config.get("model_type") in MODEL_TYPES, priority=-1)
def open_assistant(files: ModelFiles, loader: Loader) -> DrafterSpec:
    target = loader.config
    stored = Fields(files.json("config.json"), files.name)
    config = flattened(stored, _NEUTRAL, sections=["text_config"])
    if target.model_type not in _TARGET_TYPES:
        raise config.refuse(f"it is a Gemma 4 assistant, and cannot draft for a {target.model_type} model")
    check_sizes(config, {"backbone_hidden_size": target.hidden, "vocab_size": target.vocabulary})
    config = config.with_values(hidden_size_per_layer_input=0, final_logit_softcapping=None)
    decoder = gemma4_decoder(config, shared=dict.fromkeys(range(layer_count(config)), 0))
    own = decoder.of_kind(AttentionConfig)
    decoder = decoder.with_mixers(
        [_on_targets_cache(config, each, _slides(each, own), loader) for each in own]
    )
    decoder = replace(decoder, tied=stored.flag("tie_word_embeddings", True))
    described = TrainedConfig(decoder, target, aux_layers=[])
    return AssistantSpec.open(files, loader, described, drafter=Assistant)


def _slides(attention: AttentionConfig, layers: list[AttentionConfig]) -> bool:
    """Tells a layer's type by its RoPE, as a window that holds the context is none. The last is global."""
    return attention.rope is not layers[-1].rope


def _on_targets_cache(config: Fields, own: AttentionConfig, slides: bool, loader: Loader) -> AttentionConfig:
    """Returns an assistant's attention, set to read the last of the target's caches of its type."""
    layers = loader.config.of_kind(AttentionConfig)
    alike = [i for i, each in enumerate(layers) if _slides(each, layers) == slides and not each.queries_only]
    if not alike:
        raise config.refuse("it was made for another target: one with sliding layers")
    stored = layers[alike[-1]]
    assert own.rope and stored.rope
    same_heads = (own.kv_heads, own.head_dim) == (stored.kv_heads, stored.head_dim)
    if not same_heads or not torch.allclose(own.rope.frequencies, stored.rope.frequencies):
        raise config.refuse("it was made for another target: its KV heads or its RoPE differ")
    if stored.kv_heads_of(loader.target.shard.rank) != list(range(stored.kv_heads)):
        raise config.refuse(
            "it reads all of the model's KV heads, and tensor_parallel divides them: take one rank,"
            " or another drafter"
        )
    # The root has no keys yet, which leaves one entry fewer in its window. A row needs at least one.
    windows = [max(window - 1, 1) for window in (own.window, stored.window) if window]
    return replace(own, rope=stored.rope, window=min(windows, default=None), shared_layer=alike[-1])


class _ShiftedWorkspace(Workspace):
    """Rotates each row as if it stood one position later, by the target's own tables."""

    def __init__(self, targets: Workspace, batch: ForwardBatch, context: int) -> None:
        super().__init__(targets.ops, batch, context)
        self._targets = targets

    def rope_table(self, rope: Rope) -> Tensor:
        return self._targets.rope_table(rope)[1:]


class Assistant(TrainedDrafter):
    """Its rows stand at the target's last cache entry, one before the root, and so see every entry."""

    weights: AssistantWeights[Weight, Norm]

    def __init__(self, spec: AssistantSpec, weights: AssistantWeights[Weight, Norm], target: Target) -> None:
        batch = target.batch
        context = target.decoder.context
        self._roots = ForwardBatch(batch.max_rows, batch.max_batch, target.backend.device)
        super().__init__(spec, weights, target, self._roots, context)
        self.decoder.work = _ShiftedWorkspace(target.decoder.work, self._roots, context)
        self.bytes_per_pass += bytes_read([spec.stored.fc, spec.stored.post_projection], self.ops)
        self._states = self._state_rings()
        self._graphs = GraphRunner(self.ops, self._draft_pass, batch.max_outputs)
        # Asking for an auxiliary hidden state would take a prompt through the layers that it can skip.
        target.keep_aux_hidden_states([], lambda _: self._store_states())

    def _state_rings(self) -> HiddenCache:
        """Returns room for the hidden states of one tree in each request slot, addressed by position."""
        ring = pages_for(1)
        slots, pages = self.target.pool.cache.block_tables.shape
        tables = torch.arange(slots)[:, None] * ring + torch.arange(pages) % ring
        states = self.decoder.hidden.new_zeros(slots * ring * PAGE, self.config.target.hidden)
        return HiddenCache(states, tables.to(self.ops.device, torch.int32))

    def _store_states(self) -> None:
        """Keeps the last hidden states of the accepted rows, within the target's pass."""
        hidden = self.target.decoder.hidden[: self.batch.max_outputs]
        self.ops.store_hidden(hidden, self._states, self.batch.first(self.batch.outputs), drafted=False)

    def _draft_pass(self, rows: int) -> None:
        count = self.batch.count
        targets = self.target.decoder.weights
        embedded = self.buffer("embedded", self.config.target.hidden)[:rows]
        states = self.buffer("states", self.config.target.hidden)[:rows]
        self.ops.embed(targets.embedding, self.batch, embedded)
        self.ops.add_norm(embedded, None, targets.embedding_norm, embedded, count)
        self.ops.load_hidden(self._states, self.batch, states)
        self.fuse([embedded, states], None, self.decoder.residual[:rows])
        self.ops.as_roots(self.batch, self._roots)
        logits = self.decoder.transform(self.target.pool.cache, rows)
        self.ops.linear(self.decoder.hidden[:rows], self.weights.post_projection, states, count)
        self.ops.store_hidden(states, self._states, self.batch, drafted=True)
        self.propose(logits, self.batch)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "AssistantProposer":
        return AssistantProposer(request, block_table)

    def run(self, inputs: list[SequenceInput]) -> int:
        self.ops.queue.upload(self.batch.table, table_of([sequence.outputs[0] for sequence in inputs]))
        self._graphs.run(len(inputs))
        return len(inputs)

    def expand(self, rows: int) -> None:
        self._graphs.run(rows)

    def warm_up(self) -> None:
        self.ops.queue.upload(self.batch.table, table_of([]))
        self._graphs.warm_up()


class AssistantProposer(Proposer):
    first_pass_rows = 1

    def __init__(self, request: RequestState, targets_table: BlockTable) -> None:
        super().__init__(request)
        self._targets_table = targets_table
        # A preemption loses the hidden state before the root. The target's next pass gives one again.
        self._preempted = False
        self._resumed_length = 0

    def begin(self, depth: int, rows: float = math.inf) -> int:
        if self._preempted:
            self._preempted = False
            self._resumed_length = len(self.request.tokens)
        return depth if len(self.request.tokens) > self._resumed_length else 0

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        tokens = self.request.tokens
        root = root_row(tokens[-1], len(tokens) - 2, len(tokens), self.request.req_index)
        return SequenceInput.of(self._targets_table, tokens, [root], nodes)

    def release(self) -> None:
        self._preempted = True
