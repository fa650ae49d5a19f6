"""The prompts that a benchmark runs: a file, or a public set by name."""

import os
from pathlib import Path
from typing import NamedTuple

from specfast import PromptError
from specfast.bench.prompts import OWN_PROMPTS, mixed
from specfast.errors import one_line
from specfast.text.prompt_files import Conversation, conversation, read_conversations
from specfast.text.reader import STDIN

_MATHS = "{}\nWork through it step by step, and give the final answer in \\boxed{{}}."


class _Set(NamedTuple):
    repository: str
    config: str | None
    split: str
    column: str
    instruction: str = "{}"


SETS = {
    "gsm8k": _Set("openai/gsm8k", "main", "test", "question", _MATHS),
    "math500": _Set("HuggingFaceH4/MATH-500", None, "test", "problem", _MATHS),
    "humaneval": _Set(
        "openai/openai_humaneval",
        None,
        "test",
        "prompt",
        "Complete this Python function.\n```python\n{}\n```",
    ),
    "mbpp": _Set("google-research-datasets/mbpp", "sanitized", "test", "prompt"),
    "mt-bench": _Set("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt"),
}


def _download(name: str) -> list[Conversation]:
    try:
        import datasets
    except ImportError as error:
        raise PromptError(f"{name} needs the package `datasets`: pip install datasets") from error
    source = SETS[name]
    try:
        rows = datasets.load_dataset(source.repository, source.config, split=source.split)
        cells = [(row[source.column], row.get("category", name)) for row in rows]
    except Exception as error:  # `datasets` raises its own errors, the hub's and the system's.
        raise PromptError(f"cannot get {source.repository}: {one_line(error)}") from error
    return [
        conversation(
            f"{name}, row {number}",
            {
                "prompt": source.instruction.format(text) if isinstance(text, str) else text,
                "category": category,
            },
        )
        for number, (text, category) in enumerate(cells, start=1)
    ]


def pick(dataset: str | None, count: int, seed: int) -> list[Conversation]:
    """Picks prompts at random, from each category in turn."""
    path = Path(os.path.expanduser(dataset)) if dataset else OWN_PROMPTS
    if dataset not in (*SETS, STDIN) and not path.exists():
        raise PromptError(f"--dataset takes a file or one of {', '.join(SETS)}, but there is no file {path}")
    return mixed(_download(dataset) if dataset in SETS else read_conversations(path), seed)[:count]
