"""Prints the GPU memory that each rank needs, by the code that guards loading. It needs no GPU."""

import measure
import torch
import typer
from random_model import config_of

from specfast.backends.formats import INT4, INT8
from specfast.backends.triton.backend import TritonBackend
from specfast.checkpoint.fields import Fields
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.families.llama import llama

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_RANKS = {"llama-3.1-8b": (1, 2), "llama-3.1-70b": (1, 2, 4, 8), "llama-3.1-405b": (4, 8, 16)}
_FORMATS = (None, INT8, INT4)


@app.command(help=__doc__)
def main() -> None:
    backend = TritonBackend(torch.device("meta"), torch.bfloat16, None)
    print("| Model | Ranks | As stored | int8 | int4 | Cache of 8,192 tokens |")
    print("|---" * 6 + "|")
    for name, counts in _RANKS.items():
        for count in counts:
            shard = Shard(llama(Fields(config_of(name), name)), 0, count)
            models = [ModelSpec.estimate(name, shard, format) for format in _FORMATS]
            sizes = [
                *(model.weight_bytes(backend) for model in models),
                8192 * models[0].bytes_per_token(backend),
            ]
            print(f"| {name} | {count} |", *(f"{size / 1e9:.1f} |" for size in sizes))


if __name__ == "__main__":
    measure.run(app)
