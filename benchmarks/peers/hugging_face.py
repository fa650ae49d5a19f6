"""transformers' `generate`: plain, assisted by our draft model, or with prompt lookup."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from peers.base import Speeds


class _Clock(list[tuple[float, int]]):
    """A streamer. It gets the prompt and then each round's tokens, on the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def generate(
    model: Any, prompt: list[int], tokens: int, temperature: float, batch: int = 1, **settings: Any
) -> Speeds:
    ids = torch.tensor([prompt] * batch, device=model.device)
    clock = _Clock()
    settings |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": bool(temperature)}
    if temperature:
        settings |= {"temperature": temperature, "top_k": 0, "top_p": 1.0}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, pad_token_id=0, **settings)
    times, counts = zip(*clock, strict=True)
    first = 1 if len(clock) > 2 else 0  # if one round gave the whole answer, the prompt has to count
    return Speeds(len(prompt) / (times[1] - times[0]), sum(counts[first + 1 :]) / (times[-1] - times[first]))


class Transformers:
    def __init__(self, options: dict[str, Any], draft: str | None, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM

        def load(name: str, **more: Any) -> Any:
            model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=options["dtype"], **more)
            return model.to(device)

        self._model = load(options["model"], revision=options["revision"])
        self._options = options
        self.description = str(self._model.dtype).removeprefix("torch.")
        self.fixed: Sequence[str] = ["plain", "assisted"] if draft else ["plain"]
        self.candidates: Sequence[str] = ["lookup 3", "lookup 10"]
        self._settings: dict[str, dict[str, Any]] = {
            "plain": {},
            "assisted": {"assistant_model": draft and load(draft)},
            **{f"lookup {length}": {"prompt_lookup_num_tokens": length} for length in (3, 10)},
        }
        self.run("plain", [0, 0], 2)  # brings the weights into memory

    def run(self, setting: str, prompt: list[int], tokens: int) -> Speeds:
        torch.manual_seed(self._options["seed"])
        return generate(self._model, prompt, tokens, self._options["temperature"], **self._settings[setting])
