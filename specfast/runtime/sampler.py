"""Keeps the sampling tensors of each request slot in line with the request that runs in it."""

from collections.abc import Mapping

import numpy as np

from specfast.backends.queue import Queue
from specfast.backends.state import Sampler, SamplingParams
from specfast.runtime.request_state import RequestState


class SamplerState(Sampler):
    """The target and the drafter sample with the same state, so that they share their noise.

    The host sets a slot up once. From then on the device counts the tokens for the penalties.
    """

    def __init__(self, vocabulary: int, max_batch: int, queue: Queue) -> None:
        super().__init__(vocabulary, max_batch, queue.device)
        self._queue = queue
        self._current = dict[int, RequestState]()
        self._masked_rows = 0  # The number of leading output rows that may have a mask on the device.

    def prepare(self, request: RequestState, rejection: bool) -> None:
        """Sets the request's slot up, unless it is. `rejection` turns rejection sampling on for it."""
        if self._current.get(request.req_index) is not request:
            self.forget(request.req_index)  # If the upload fails halfway, the slot is nobody's.
            self._reset(request, rejection)
            self._current[request.req_index] = request

    def set_masks(self, masks: Mapping[int, bytes]) -> None:
        """Gives these output rows of the target's next pass their masks, and the others none."""
        if not masks and not self._masked_rows:
            return
        used = max(masks, default=-1) + 1
        rows = np.full(max(used, self._masked_rows), -1)
        self._masked_rows = used
        rows[list(masks)] = range(len(masks))
        self._queue.upload(self.mask_rows, rows)
        self._queue.upload(self.masks, np.frombuffer(b"".join(masks.values()), np.int32))

    def forget(self, req_index: int) -> None:
        """Notes that the slot may have counted tokens that its request does not have."""
        self._current.pop(req_index, None)

    def _reset(self, request: RequestState, rejection: bool) -> None:
        settings = request.settings
        vocabulary = self.bias.shape[1]
        row = SamplingParams(
            temperature=settings.temperature,
            top_k=min(settings.top_k, vocabulary),
            top_p=settings.top_p and max(settings.top_p, 1e-30),  # Rounded to 0, it would mean "off".
            min_p=settings.min_p,
            repetition=settings.repetition_penalty,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
            rejection=rejection and settings.temperature > 0,
        )
        bias = np.zeros(vocabulary, dtype=np.float32)
        seen = np.zeros(vocabulary, dtype=np.int32)
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        seen[request.prompt] = 1
        np.add.at(seen, request.tokens[len(request.prompt) :], 2)
        self._queue.upload(self.settings, row, start=request.req_index * len(row))
        self._queue.upload(self.seeds, [request.noise_key], start=request.req_index)
        self._queue.upload(self.bias, bias, start=request.req_index * vocabulary)
        self._queue.upload(self.seen, seen, start=request.req_index * vocabulary)
