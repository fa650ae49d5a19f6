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

_HEARTBEAT = 1.0  # in seconds
_TIMEOUT = 40.0  # in seconds


class Watchdog:
    def __init__(self, name: str, rank: int, count: int) -> None:
        """Starts a thread that counts this rank's heartbeats in torchrun's store, and reads the others'."""
        self.waiting = False  # This is True while the rank depends on the others.
        self._rank = rank
        self._keys = [f"specfast/{name}/{each}" for each in range(count)]
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, timeout=timedelta(seconds=10))  # type: ignore[attr-defined]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="specfast watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _listen(self) -> None:
        beats = [0] * len(self._keys)
        heard = [time.monotonic()] * len(self._keys)
        while not self._stopped.wait(_HEARTBEAT):
            before = beats
            with contextlib.suppress(RuntimeError):  # A store that has gone counts as silence.
                beats = [self._store.add(key, int(rank == self._rank)) for rank, key in enumerate(self._keys)]
            for rank, beat in enumerate(beats):
                if beat != before[rank] or not self.waiting or rank == self._rank:
                    heard[rank] = time.monotonic()
                elif time.monotonic() - heard[rank] > _TIMEOUT:
                    print(f"specfast: error: rank {rank} has stopped answering", file=sys.stderr, flush=True)
                    os._exit(1)
