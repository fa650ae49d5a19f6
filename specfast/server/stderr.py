"""Keeps the server going when nobody reads its stderr."""

import contextlib
import io
import os
import queue
import sys
import threading
from collections.abc import Iterator

_MOST_WAITING = 4096  # writes
_FLUSH_SECONDS = 1


class _QueuedWriter(io.RawIOBase):
    """Hands its writes to a thread. While that is blocked and too many wait, it drops them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting = queue.Queue[bytes | None](_MOST_WAITING)
        self._dropped = 0
        self._thread = threading.Thread(target=self._drain, name="specfast log", daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def write(self, data: object) -> int:
        assert isinstance(data, bytes | memoryview)
        notice = (
            f"specfast: {self._dropped} lines were dropped, as stderr was not read\n" if self._dropped else ""
        )
        try:
            self._waiting.put_nowait(notice.encode() + bytes(data))
            self._dropped = 0
        except queue.Full:
            self._dropped += bytes(data).count(b"\n")
        return len(data)

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put(None, timeout=_FLUSH_SECONDS)
        self._thread.join(_FLUSH_SECONDS)

    def _drain(self) -> None:
        # It avoids sys.stderr, whose lock the interpreter needs in order to exit.
        while (data := self._waiting.get()) is not None:
            with contextlib.suppress(OSError):  # The reader may have gone.
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """Within this, a write to sys.stderr returns at once."""
    writer = _QueuedWriter(2)
    encoding = getattr(sys.stderr, "encoding", None)
    text = io.TextIOWrapper(io.BufferedWriter(writer), encoding, "backslashreplace", line_buffering=True)
    try:
        with contextlib.redirect_stderr(text):
            yield
    finally:
        text.flush()
        writer.finish()
