"""Times each op of a back end as often as a pass calls it, and PyTorch's matmul and attention beside them."""

from collections.abc import Callable
from functools import partial

import passes
import torch
import torch.nn.functional as F
from measure import medians

from specfast.bench.hardware import Bandwidth, Work, bytes_per_pass
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.mlp import MlpConfig
from specfast.runtime.target import Target
from specfast.settings import MAX_LOGPROBS

READING = "reading", 0  # the time for as many bytes as a pass reads, and nothing else
_UNCACHED = 1 << 29  # bytes, far more than a processor's cache holds


def each_layer(op: Callable[[int], object], layers: int, times: int = 1) -> Callable[[], None]:
    """Calls an op as often as a pass does, on each layer's own data so that none stays cached."""

    def each() -> None:
        for index in list(range(layers)) * times:
            op(index)

    return each


def our_ops(target: Target, count: int) -> dict[str, Work]:
    decoder = target.decoder
    caches = target.pool.cache.layers
    sampler = target.sampler
    ops = decoder.backend
    batch = decoder.batch
    weights = decoder.weights
    config = decoder.config
    bucket = passes.bucket(ops, count)
    layers = partial(each_layer, layers=len(config.layers))
    attention = config.of_kind(AttentionConfig)[0]
    mlp = config.of_kind(MlpConfig)[0]
    head = weights.head
    assert head

    def noise(width: int) -> torch.Tensor:
        return torch.randn(bucket, width, dtype=ops.dtype, device=ops.device)

    x, y, residual, wide, gated = map(noise, [config.hidden] * 3 + [mlp.width] * 2)
    token = noise(config.embedding_width or config.hidden)
    qkv = noise(attention.qkv_width)
    attended = noise(attention.query_width)
    logits = decoder.logits[:bucket]
    layer = weights.layers
    rows = batch.count
    ids = torch.zeros(len(logits), MAX_LOGPROBS, dtype=torch.int64, device=ops.device)
    scores, values = (torch.zeros(len(logits), MAX_LOGPROBS + n, device=ops.device) for n in (0, 1))
    work: dict[str, Callable[[], None]] = {
        "embed": lambda: ops.embed(weights.embedding, batch, token),
        "add_norm": layers(lambda i: ops.add_norm(residual, x, layer[i].mlp_norm, y, rows), times=2),
        "linear: qkv": layers(lambda i: ops.linear(x, layer[i].mixer.qkv, qkv, rows)),
        "rope_store": layers(lambda i: layer[i].mixer.store(qkv, caches[i], batch, decoder.work)),
        "attend": layers(lambda i: ops.attend(qkv, *caches[i], batch, attended)),
        "linear: attention out": layers(lambda i: ops.linear(attended, layer[i].mixer.out, y, rows)),
        "linear: gate and up": layers(lambda i: ops.linear(x, layer[i].mlp.up, gated, rows, mlp.activation)),
        "linear: down": layers(lambda i: ops.linear(wide, layer[i].mlp.down, y, rows)),
        "linear: head": lambda: ops.linear(token, head, logits, batch.outputs),
        "propose": lambda: ops.propose(logits, batch, sampler, ids, scores),
        "accept": lambda: ops.accept(logits, batch, sampler),
        "commit": lambda: decoder.commit(target.pool.cache),
        "logprobs": lambda: ops.logprobs(logits, batch, ids, values),
    }
    return {name: ops.capture(op) for name, op in work.items()}


class PyTorchOps:
    """Runs PyTorch's matmul and fused attention on 16-bit numbers, with no pages, mask or activation."""

    def __init__(self, target: Target, context: int) -> None:
        self._backend = backend = target.decoder.backend
        self._config = config = target.decoder.config
        self._attention = attention = config.of_kind(AttentionConfig)[0]
        mlp = config.of_kind(MlpConfig)[0]
        dtype = torch.bfloat16 if backend.name == "cpu" else backend.dtype
        self._noise = partial(torch.randn, dtype=dtype, device=backend.device)

        def copies(*shape: int, most: int = len(config.layers)) -> list[torch.Tensor]:
            first = self._noise(shape)
            return [first.clone() for _ in range(min(_UNCACHED // first.nbytes + 1, most))]

        up_parts = 2 if mlp.fused else len(mlp.up_names)
        self._matrices = {
            "linear: qkv": copies(attention.qkv_width, config.hidden),
            "linear: attention out": copies(config.hidden, attention.query_width),
            "linear: gate and up": copies(up_parts * mlp.width, config.hidden),
            "linear: down": copies(config.hidden, mlp.width),
            "linear: head": copies(config.vocabulary, config.embedding_width or config.hidden, most=1),
        }
        self._caches = copies(2, 1, attention.kv_heads, context, attention.head_dim)

    def ops(self, count: int) -> dict[str, Work]:
        config = self._config
        caches = self._caches
        q = self._noise(1, self._attention.heads, count, self._attention.head_dim)

        def attend(index: int) -> None:
            keys, values = caches[index % len(caches)]
            F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

        def linear(x: torch.Tensor, copies: list[torch.Tensor], index: int) -> None:
            F.linear(x, copies[index % len(copies)])

        work = {"attend": each_layer(attend, len(config.layers))}
        for name, copies in self._matrices.items():
            op = partial(linear, self._noise(count, copies[0].shape[1]), copies)
            work[name] = each_layer(op, 1 if name == "linear: head" else len(config.layers))
        graphed = self._backend.name == "triton"  # the cpu back end can capture only its own ops
        return {name: self._backend.capture(op) if graphed else op for name, op in work.items()}


def time_ops(target: Target, counts: list[int], context: int, repeats: int) -> dict[tuple[str, int], float]:
    chain = passes.ChainPass(target, context)
    peer = PyTorchOps(target, context)
    bandwidth = Bandwidth(target.backend)
    ours = {READING: lambda: bytes_per_pass(target, context) / bandwidth.measure()}
    theirs = {}
    for count in counts:
        ours["whole pass", count] = chain.timer(count, context)  # It writes the batch for the ops after it.
        for name, op in our_ops(target, count).items():
            ours[name, count] = passes.timer(op, target.backend)
        for name, op in peer.ops(count).items():
            theirs[f"{name}, PyTorch", count] = passes.timer(op, target.backend)
    # PyTorch's threads spin on after their work, so its ops follow ours rather than mix with them.
    return medians(ours | theirs, repeats)
