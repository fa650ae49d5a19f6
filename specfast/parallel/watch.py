"""Ends a process that waits for a rank which has gone silent.

When a process dies, its peers see the connection close. When a machine is cut off or frozen they see
nothing, and a collective cannot be interrupted from Python. A timeout on it will not do, since a
rank may rightly wait long for another that is loading.
"""

import contextlib
import os
import sys
import threading
import time
from datetime import timedelta

import torch.distributed as dist

_BEAT, _PATIENCE = 1.0, 40.0  # seconds


class Watch:
    def __init__(self, name: str, rank: int, count: int) -> None:
        """Each rank beats in torchrun's store, and listens to all."""
        self.waiting = False  # whether this rank needs the others just now
        self._rank, self._keys = rank, [f"specfast/{name}/{each}" for each in range(count)]
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, timeout=timedelta(seconds=10))  # type: ignore[attr-defined]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="specfast watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _listen(self) -> None:
        beats, heard = [0] * len(self._keys), [time.monotonic()] * len(self._keys)
        while not self._stopped.wait(_BEAT):
            before = beats
            with contextlib.suppress(RuntimeError):  # the store has gone, which is silence too
                beats = [self._store.add(key, int(rank == self._rank)) for rank, key in enumerate(self._keys)]
            for rank, beat in enumerate(beats):
                if beat != before[rank] or not self.waiting or rank == self._rank:
                    heard[rank] = time.monotonic()
                elif time.monotonic() - heard[rank] > _PATIENCE:
                    print(f"specfast: error: rank {rank} has stopped answering", file=sys.stderr, flush=True)
                    os._exit(1)
