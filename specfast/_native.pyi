from typing import ClassVar

from torch import Tensor

from specfast.backends.base import DeltaRule, Norm, Weight
from specfast.backends.state import ForwardBatch, HiddenCache, KVCache, Sampler
from specfast.backends.trees import DraftTrees

TILE: int
BLOCK: int

class Format:
    float32: ClassVar[Format]
    float16: ClassVar[Format]
    bfloat16: ClassVar[Format]
    int8: ClassVar[Format]
    int4: ClassVar[Format]
    table4: ClassVar[Format]
    float8: ClassVar[Format]
    grouped: ClassVar[Format]

class Activation:
    __members__: ClassVar[dict[str, Activation]]

class Scoring:
    __members__: ClassVar[dict[str, Scoring]]

class Op: ...

class Program:
    def __init__(self, ops: list[Op], /) -> None: ...

class Device:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def run(self, program: Program, /) -> None: ...
    def read(self, data: Tensor, ahead: int, /) -> int: ...

def instruction_sets() -> list[str]: ...
def block_bytes(format: Format, /) -> int: ...
def pack(
    source: Tensor,
    source_format: Format,
    importance: Tensor,
    weight: Weight,
    format: Format,
    part: int,
    first_channel: int,
    /,
) -> Op: ...
def embed(weight: Weight, format: Format, batch: ForwardBatch, out: Tensor, by_position: bool, /) -> Op: ...
def add_norm(
    residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, count: Tensor, /
) -> Op: ...
def linear(
    x: Tensor,
    weight: Weight,
    format: Format,
    out: Tensor,
    first_channel: int,
    count: Tensor,
    activation: Activation,
    may_round: bool,
    /,
) -> Op: ...
def experts(
    x: Tensor,
    router: Tensor,
    top_k: int,
    scoring: Scoring,
    up: Weight,
    up_format: Format,
    down: Weight,
    down_format: Format,
    out: Tensor,
    count: Tensor,
    activation: Activation,
    may_round: bool,
    /,
) -> Op: ...
def norm_columns(x: Tensor, first: int, norm: Norm, count: Tensor, /) -> Op: ...
def gate(x: Tensor, gates: Tensor, count: Tensor, /) -> Op: ...
def recur(
    x: Tensor,
    rule: DeltaRule,
    states: Tensor,
    slots: Tensor,
    batch: ForwardBatch,
    out: Tensor,
    commit: bool,
    /,
) -> Op: ...
def rope_store(
    qkv: Tensor, rope: Tensor | None, cache: KVCache, layer: int, batch: ForwardBatch, norm: Norm | None, /
) -> Op: ...
def attend(
    qkv: Tensor,
    cache: KVCache,
    layer: int,
    batch: ForwardBatch,
    out: Tensor,
    window: int,
    scale: float | None,
    /,
) -> Op: ...
def commit(cache: KVCache, batch: ForwardBatch, /) -> Op: ...
def store_hidden(x: Tensor, cache: HiddenCache, batch: ForwardBatch, drafted: bool, /) -> Op: ...
def load_hidden(cache: HiddenCache, batch: ForwardBatch, out: Tensor, /) -> Op: ...
def convolve(
    x: Tensor, static: Tensor, dynamic: Tensor, side: int, previous: Tensor, out: Tensor, count: Tensor, /
) -> Op: ...
def gather_logits(
    logits: Tensor,
    starts: Tensor | None,
    bias: Tensor | None,
    columns: Tensor | None,
    batch: ForwardBatch,
    out: Tensor,
    /,
) -> Op: ...
def rescore(
    logits: Tensor,
    gates: Tensor,
    starts: Tensor,
    predecessor: Tensor,
    successors: Tensor,
    top_k: int,
    batch: ForwardBatch,
    out: Tensor,
    /,
) -> Op: ...
def propose(
    logits: Tensor,
    batch: ForwardBatch,
    sampler: Sampler,
    tokens: Tensor,
    scores: Tensor,
    target_ids: Tensor | None,
    /,
) -> Op: ...
def grow(trees: DraftTrees, batch: ForwardBatch, sampler: Sampler, last: bool, /) -> Op: ...
def accept(logits: Tensor, batch: ForwardBatch, sampler: Sampler, /) -> Op: ...
def logprobs(logits: Tensor, batch: ForwardBatch, tokens: Tensor, values: Tensor, /) -> Op: ...
