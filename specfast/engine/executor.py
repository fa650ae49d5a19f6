"""Runs an engine's calls in this process, or on several ranks.

Only rank 0 does a call's work: it schedules, drafts and samples, so every choice that depends on
timing or chance is made once. The other ranks run their share of each pass that it broadcasts, until
it sends the outcome.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial

from specfast.distributed.group import TensorParallelGroup, Value, attempt
from specfast.errors import SettingError, SpecfastError
from specfast.models.decoder import Decoder
from specfast.results import Chunk
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import pass_inputs
from specfast.runtime.target import verification_ops

Stream = Generator[Chunk, None, None]


class Worker:
    """Runs the target's shard on a rank other than 0."""

    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        self.decoder = decoder
        self._inputs = pass_inputs(decoder, pool)
        # All ranks must capture a collective together, so each of rank 0's runners has its own graphs here.
        ops = partial(verification_ops, decoder, pool, None)
        self.graphs = defaultdict[int, GraphRunner](partial(GraphRunner, decoder.backend, ops))

    def serve(self, group: TensorParallelGroup) -> None:
        """Runs the passes that rank 0 broadcasts, until it has no more."""
        runner, bucket = group.broadcast_inputs(self._inputs)
        while bucket:
            self.graphs[runner].run(bucket)
            runner, bucket = group.broadcast_inputs(self._inputs)


class LocalExecutor:
    def call(self, work: Callable[[], Value]) -> Value:
        return work()

    def stream(self, start: Callable[[], Stream]) -> Stream:
        return start()

    def close(self) -> None:
        """Does nothing, since a local executor holds no resources."""


class DistributedExecutor:
    def __init__(self, group: TensorParallelGroup, worker: Worker | None) -> None:
        self._group = group
        self._worker = worker
        self._thread = threading.current_thread()
        with group.synchronized():
            # Without this wait, the first request's time would include another rank's loading.
            group.all_gather_object(None)

    def call(self, work: Callable[[], Value]) -> Value:
        if threading.current_thread() is not self._thread:  # Threads could reorder the ranks' calls.
            raise SettingError("with tensor_parallel, only the thread that made an engine may use it")
        outcome = None
        with self._group.synchronized():
            if self._worker:
                self._worker.serve(self._group)
            else:
                outcome = attempt(work)
                self._group.broadcast_inputs([])
            shared: Value | SpecfastError = self._group.broadcast_object(outcome)
        if isinstance(shared, SpecfastError):
            raise outcome if isinstance(outcome, SpecfastError) else shared
        return shared

    def stream(self, start: Callable[[], Stream]) -> Stream:
        streams: list[Stream] = []  # Only rank 0 has a stream.
        self.call(lambda: streams.append(start()))

        def chunks() -> Stream:
            with ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(closing(stream))
                while not (chunk := self.call(lambda: next(streams[0]))).result:
                    yield chunk
            yield chunk

        return chunks()

    def close(self) -> None:
        self._group.close()
        self._worker = None
