"""The look of the benchmarks' tables."""

from rich import box
from rich.table import Column, Table


def new_table(label: str, *headers: str, title: str | None = None) -> Table:
    """Returns a table that wraps its cells in a narrow terminal, and never cuts one short."""
    columns = Column(label, no_wrap=True), *(Column(header, overflow="fold") for header in headers)
    return Table(*columns, title=title, box=box.SIMPLE, pad_edge=False, collapse_padding=True)


def rows_label(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
