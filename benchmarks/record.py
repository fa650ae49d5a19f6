"""Records a model's answers, its drafter's top-k lists and the times of their passes, for planner.py."""

import gzip
import json
import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import measure
import named_sets
import typer
from measure import DEFAULT_MODEL, medians
from passes import timer
from replay import Answer

from specfast import SettingError, SpecfastError
from specfast.bench.hardware import describe
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.errors import one_line
from specfast.planning.calibration import TopK
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.tree import committed_rows
from specfast.settings import integer
from specfast.utils.saving import staged

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_VERSION = 1
_CONTEXTS = (16, 64, 256)  # The drafter is recorded after reading this much of a prompt, and all of it.
_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)
_TEMPERATURES = (0.0, 0.8)  # The prompts take them in turn.


def load(path: Path) -> tuple[dict[str, Any], list[Answer]]:
    """Returns a recording's times of passes by weight format, and its answers."""
    try:
        stored = json.loads(gzip.decompress(path.read_bytes()))
        if (version := stored["format_version"]) != _VERSION:
            raise SpecfastError(f"{path} has the format version {version}: it needs a newer specfast")
        answers = []
        for answer in stored["answers"]:
            rankings = {
                int(read): [{int(token): logit for token, logit in one.items()} for one in some]
                for read, some in answer["rankings"].items()
            }
            answers.append(Answer(answer["prompt"], answer["tokens"], rankings))
        return stored["passes"], answers
    except (gzip.BadGzipFile, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SpecfastError(f"{path} is not a recording of record.py ({one_line(error)})") from error


def _top_ks(engine: EngineCore, request: RequestState, tokens: list[int], read: int) -> list[TopK]:
    """Returns the drafter's top-k list for each token, when it has read only so much of the prompt."""
    assert engine.speculator
    target = engine.target
    proposer = engine.speculator.proposer(request, BlockTable())
    found = []
    for token in tokens:
        target.sampler.prepare(request, rejection=False)
        proposer.sync()
        proposer.begin(1, read)
        engine.speculator.run([proposer.first_pass(1, 0)])
        scores = (target.trees.scores[0] - target.trees.scores[0, 0]) * (request.settings.temperature or 1)
        pairs = zip(target.trees.tokens[0].tolist(), scores.tolist(), strict=True)
        found.append({candidate: round(logit, 1) for candidate, logit in pairs if logit > -math.inf})
        request.tokens.append(token)
    proposer.release()
    return found


def _answer(engine: EngineCore, prompt: Any, **given: Any) -> Answer:
    result = engine.generate(prompt, **given)
    settings = engine.check_settings(given)
    ids = result.prompt_token_ids
    tokens = result.token_ids
    reads = [*(read for read in _CONTEXTS if 1.5 * read < len(ids)), len(ids)]
    return Answer(ids, tokens, {n: _top_ks(engine, RequestState(ids, settings), tokens, n) for n in reads})


def _passes(engine: EngineCore, draft: ModelRunner, repeats: int) -> dict[str, Any]:
    """Times both models' passes, behind 64 tokens of context."""
    runners = {"target": engine.target.runner, "drafter": draft}
    tokens = [0] * (64 + max(_ROWS))
    tables = {name: BlockTable() for name in runners}
    backend = draft.decoder.backend

    def run(name: str, rows: int) -> None:
        tables[name].num_computed = min(tables[name].num_computed, 64)
        runners[name].run([SequenceInput.of(tables[name], tokens, committed_rows(tokens, 64, 64 + rows))])

    cases = [(name, rows) for name in runners for rows in _ROWS]
    times = medians({case: timer(partial(run, *case), backend) for case in cases}, repeats)
    sizes = [runner.decoder.weights.bytes_per_pass for runner in runners.values()]
    return {
        **{name: [round(times[name, rows], 5) for rows in _ROWS] for name in runners},
        "rows": _ROWS,
        "draft_share": round(sizes[1] / sizes[0], 4),
        "cheap_rows": backend.cheap_rows,
        "max_rows": backend.buckets[-1],
        "hardware": describe(backend),
    }


@app.command(help=__doc__)
@flags.shared("draft", "device", "threads", max_new_tokens=96)
def main(
    context: typer.Context,
    out: Annotated[Path, typer.Argument(help="A .json.gz file to write.", dir_okay=False)],
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    dataset: Annotated[str | None, typer.Option(help="As for throughput.py.")] = None,
    max_samples: Annotated[int, typer.Option(help="The most prompts.")] = 32,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 5,
    **shared: Any,
) -> None:
    conversations = named_sets.pick(dataset, integer("--max-samples", max_samples, 1), 0)
    repeats = integer("--repeats", repeats, 1)
    passes = {}
    answers = []
    with staged(out) as staging:
        for quantize in ("int8", "int4", None):
            with flags.open_engine({**context.params, "quantize": quantize, "prefix_cache": False}) as engine:
                if not (engine.speculator and engine.speculator.draft_model):
                    raise SettingError("a recording needs a draft model: name one with --draft")
                for index, conversation in enumerate(conversations if quantize == "int8" else ()):
                    settings = {"temperature": _TEMPERATURES[index % 2], "seed": index}
                    prompt = conversation.prompt([], engine.text_tokenizer)
                    answers.append(
                        _answer(engine, prompt, max_new_tokens=shared["max_new_tokens"], **settings)
                    )
                passes[quantize or "as stored"] = _passes(engine, engine.speculator.draft_model, repeats)
        stored = {"model": model, "drafter": engine.drafter_name, "passes": passes}
        text = json.dumps({"format_version": _VERSION, **stored, "answers": [*map(asdict, answers)]})
        staging.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    measure.run(app)
