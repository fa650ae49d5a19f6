"""The `specfast` command."""

from specfast.cli.commands import app, main

__all__ = ["app", "main"]
