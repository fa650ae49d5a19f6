"""Keeps the sampling tensors of each request slot in line with the request that runs in it."""

import numpy as np
import torch

from specfast.backends.state import Sampler, SamplingParams, write
from specfast.runtime.request_state import RequestState


class SamplerState(Sampler):
    """The target and the drafter sample with the same state, so that they share their noise."""

    def __init__(self, vocabulary: int, max_batch: int, device: torch.device) -> None:
        super().__init__(vocabulary, max_batch, device)
        # Each slot has its request, and how many of its tokens the penalties have counted.
        self._current: dict[int, tuple[RequestState, int]] = {}

    def prepare(self, request: RequestState, rejection: bool) -> None:
        """Brings the request's slot up to date. `rejection` turns rejection sampling on for it."""
        settings, current = request.settings, self._current.pop(request.req_index, None)
        if not current or current[0] is not request:
            self._reset(request, rejection)
            current = request, len(request.prompt)
        if settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty:
            for token in request.tokens[current[1] :]:
                self.seen[request.req_index, token] += 2
        self._current[request.req_index] = request, len(request.tokens)

    def _reset(self, request: RequestState, rejection: bool) -> None:
        settings, index, vocabulary = request.settings, request.req_index, self.bias.shape[1]
        if rejection := rejection and settings.temperature > 0:
            self.allocate_proposals(index)
        row = SamplingParams(
            temperature=settings.temperature,
            top_k=min(settings.top_k, vocabulary),
            top_p=settings.top_p and max(settings.top_p, 1e-30),  # Rounded to 0, it would mean "off".
            min_p=settings.min_p,
            repetition=settings.repetition_penalty,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
            rejection=rejection,
        )
        bias, seen = np.zeros(vocabulary, dtype=np.float32), np.zeros(vocabulary, dtype=np.int32)
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        seen[request.prompt] = 1
        write(self.settings[index], np.array(row, dtype=np.float32))
        write(self.seeds, np.array([request.seed], dtype=np.uint64).view(np.int64), start=index)
        write(self.bias[index], bias)
        write(self.seen[index], seen)
