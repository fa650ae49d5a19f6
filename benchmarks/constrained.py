"""Times extraction into a JSON schema, by constrained plain decoding and by the default."""

import random
import time
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import measure
import report
import typer
from measure import DEFAULT_MODEL
from results import Results
from throughput import versions

from specfast import SpecfastError
from specfast.bench import turns
from specfast.bench.hardware import describe
from specfast.cli import flags
from specfast.drafters import drafting
from specfast.runtime.sampler import SamplerState
from specfast.settings import integer
from specfast.text.constraint import Constraint
from specfast.text.prompt_files import Conversation

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


_TEXT = {"type": "string"}
_ITEM = _object(product=_TEXT, quantity={"type": "integer"}, unit_price={"type": "number"})
_ORDER = _object(
    company=_TEXT,
    city=_TEXT,
    delivery={"enum": ["standard", "express"]},
    items={"type": "array", "items": _ITEM},
    summary=_TEXT,
)
_COMPANIES = "Harbour Bakery", "Northfield School", "Blue Kite Studio", "Old Mill Hotel", "Riverside Clinic"
_CITIES = "Leeds", "Porto", "Gdansk", "Tampere", "Bologna", "Ghent"
_PRODUCTS = "desk lamps", "oak shelves", "paper towels", "folding chairs", "ink cartridges", "steel kettles"
_LETTERS = (
    "Hello, this is {company} in {city}. We would like {items}. {urgency}",
    "{urgency} Please send {items} to our branch in {city}. Regards, {company}",
    "Note from today's call: {company} ({city}) has agreed to take {items}. {urgency}",
)
_URGENCIES = "It is needed by tomorrow.", "There is no hurry.", "Next month is early enough."


def orders(count: int) -> list[Conversation]:
    """Makes up letters that order goods."""
    rng = random.Random(0)
    found = []
    for index in range(count):
        items = " and ".join(
            f"{rng.randrange(2, 60)} {name} at {rng.randrange(200, 9000) / 100:.2f} euros each"
            for name in rng.sample(_PRODUCTS, rng.randrange(1, 4))
        )
        parts = {
            "company": rng.choice(_COMPANIES),
            "city": rng.choice(_CITIES),
            "urgency": rng.choice(_URGENCIES),
        }
        letter = rng.choice(_LETTERS).format(items=items, **parts)
        prompt = f"Extract the order from this letter as JSON, with a summary of one sentence.\n\n{letter}"
        found.append(Conversation(f"order {index}", "extraction", [], [prompt]))
    return found


class MaskClock:
    """Adds up the host's time for grammars: their masks, forced tokens, and the pruning of trees."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._inside = False
        for owner, name in (
            (Constraint, "mask"),
            (Constraint, "forced"),
            (drafting, "constrain"),
            (SamplerState, "set_masks"),
        ):
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any) -> Any:
            outer = not self._inside
            self._inside = True
            started = time.perf_counter()
            result = function(*arguments)
            if outer:
                self.seconds += time.perf_counter() - started
                self._inside = False
            return result

        return timed


@app.command(help=__doc__)
@flags.shared(
    "temperature", "draft", "Engine", without=("prefix_cache", "tensor_parallel"), max_new_tokens=192
)
def main(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    max_samples: Annotated[int, typer.Option(help="The number of letters.")] = 12,
    **shared: Any,
) -> None:
    common = {name: shared[name] for name in ("max_new_tokens", "temperature")}
    common |= {"seed": 0, "json_schema": _ORDER, "chat_template_kwargs": {"enable_thinking": False}}
    conversations = orders(integer("--max-samples", max_samples, 1))
    with flags.open_engine({**context.params, "prefix_cache": False}) as engine:
        found = list(
            turns.run_turns(engine, conversations, {turns.PLAIN: {**common, "speculate": 0}, "auto": common})
        )
        clock = MaskClock()  # It comes last, so that it does not slow the comparison.
        again = [
            engine.generate(chat.prompt([], engine.text_tokenizer), **common).stats for chat in conversations
        ]
        hardware = describe(engine.target.backend)
    report.show(
        Results({**context.params, "drafter": engine.drafter_name}, hardware, versions(), found, {}, {})
    )
    if any(turn.changed for turn in found):
        raise SpecfastError("speculation changed the output, which is a bug in specfast")
    seconds = sum(run.draft_seconds + run.verify_seconds + run.host_seconds for run in again)
    report.console.print(f"under the default, masks take {clock.seconds / seconds:.1%} of a round")


if __name__ == "__main__":
    measure.run(app)
