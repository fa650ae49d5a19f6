"""The logger "specfast", on which the engine reports what it has chosen by itself."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints to stderr as long as the application has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(
                f"specfast: {record.getMessage()}\n", end="", file=sys.stderr
            )  # Threads do not mix a write.


log = logging.getLogger("specfast")
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
