"""Runs llama.cpp as a peer, through the programs of a build."""

import re
import struct
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from peers import Speeds

from specfast import SettingError, SpecfastError

Folder = Annotated[
    Path | None, typer.Option("--llama-cpp", help="The folder of a llama.cpp build.", file_okay=False)
]

# What its system_info calls the instructions of each of our sets.
_FEATURES = {
    "zen4": ("AVX512", "AVX512_VNNI"),
    "avx512vnni": ("AVX512", "AVX512_VNNI"),
    "avx512": ("AVX512",),
    "avx2": ("AVX2", "FMA", "F16C"),
    "neon": ("NEON", "DOTPROD"),
}
# It decodes faster from memory of its own than from a mapped file.
_FLAGS = "--load-mode none --top-k 0 --top-p 1 --min-p 0 --ignore-eos --no-escape"
_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"


class Build:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder / "bin" if (folder / "bin").is_dir() else folder, threads

    def run(self, program: str, *arguments: object, find: Sequence[str]) -> list[tuple[str, ...]]:
        """Runs a program, and returns the groups of each pattern's last match in its output."""
        if not (path := self._folder.resolve() / program).is_file():
            raise SettingError(f"there is no {path}: build that target of llama.cpp")
        command = [str(path), *map(str, arguments), "--threads", str(self._threads)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        matches = [list(re.finditer(pattern, printed)) for pattern in find]
        if done.returncode or not all(matches):
            last = " / ".join(printed.strip().splitlines()[-3:])
            raise SpecfastError(f"{program} gave no result, and the status {done.returncode}: {last}")
        return [each[-1].groups() for each in matches]

    def check(self, gguf: Path) -> None:
        """Refuses a build that leaves the processor's vector units idle: beating it would show nothing."""
        from specfast._native import instruction_sets

        brief = "--model", gguf, "--ctx-size", 256, "--prompt", "a", "--predict", 1, "--no-conversation"
        ((info,),) = self.run("llama-completion", *brief, find=["system_info:(.*)"])
        wanted = _FEATURES.get(instruction_sets()[0], ())
        if lacking := [name for name in wanted if f" {name} = 1" not in info]:
            raise SettingError(
                f"the llama.cpp in {self._folder} does not use this processor's {', '.join(lacking)}:"
                " build it with -DGGML_NATIVE=ON"
            )

    def divergence(self, gguf: Path, windows: torch.Tensor, logprobs: torch.Tensor) -> tuple[float, float]:
        """Returns the mean KL divergence from `logprobs`, which are float32's, and the perplexity."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(b"_logits_" + struct.pack("3i", windows.shape[1], logprobs.shape[1], len(windows)))
            file.write(windows.int().numpy().tobytes())
            for row in logprobs:  # 16 bits for the 16 nats below the likeliest token
                least, step = float(row.max()) - 16, 16 / 65535
                codes = torch.nn.functional.pad(
                    ((row - least) / step).round().clamp(min=0), (0, len(row) % 2)
                )
                file.write(struct.pack("2f", step, least) + codes.numpy().astype("uint16").tobytes())
            file.flush()
            (divergence,), (perplexity,) = self.run(
                "llama-perplexity",
                *("--model", gguf, "--ctx-size", windows.shape[1], "--batch-size", windows.shape[1]),
                *("--kl-divergence", "--kl-divergence-base", file.name),
                find=[r"Mean +KLD: +(\S+)", r"Mean PPL\(Q\) +: +(\S+)"],
            )
        return float(divergence), float(perplexity)


class LlamaCpp:
    fixed: Sequence[str] = ("plain",)

    def __init__(self, build: Build, tokenizer: Any, options: dict[str, Any]) -> None:
        self._build, self._tokenizer = build, tokenizer
        gguf, draft, temperature = options["gguf"], options["draft_gguf"], options["temperature"]
        self.description = Path(gguf).name + (f", drafting by {Path(draft).name}" if draft else "")
        self._common = [
            "--model",
            gguf,
            "--temp",
            temperature,
            "--seed",
            options["seed"] % 2**31,
            *_FLAGS.split(),
        ]
        settings = {"lookup": f"ngram-simple {_LOOKUP}"}
        if draft:
            most = "--spec-draft-sampling probabilistic " * bool(temperature) + "--spec-draft-n-max"
            settings |= {f"drafting {length}": f"draft-simple {most} {length}" for length in (1, 2, 3, 5)}
            settings["drafting up to 7"] = f"draft-simple {most} 7 --spec-draft-p-min 0.5"
            settings["lookup and drafting 3"] = f"ngram-simple,draft-simple {most} 3 {_LOOKUP}"
        self.candidates: Sequence[str] = list(settings)
        self._drafting = {
            name: ["--spec-type", *flags.split(), *(("--model-draft", draft) if "draft-" in flags else ())]
            for name, flags in settings.items()
        }

    def run(self, setting: str, prompt: list[int], tokens: int) -> Speeds:
        start = self._tokenizer.encode("")  # llama.cpp adds these tokens by itself.
        text = self._tokenizer.decode(prompt[len(start) :] if prompt[: len(start)] == start else prompt)
        room = len(prompt) + tokens + 64
        with tempfile.NamedTemporaryFile() as file:
            file.write(f"{text}\n".encode())  # llama.cpp drops one line end.
            file.flush()
            flags = *self._common, "--file", file.name, "--ctx-size", room, "--batch-size", room
            if setting == "plain":
                timed = r"eval time = +(\S+) ms / +(\d+) "
                patterns = [f"prompt {timed}tokens", f"{timed}runs"]
                found = self._build.run(
                    "llama-completion", *flags, "--predict", tokens, "--no-conversation", find=patterns
                )
                parts = [(int(count), float(ms) / 1e3) for ms, count in found]
            else:  # This program goes one token past the limit.
                patterns = [rf"{part} +(\d+) tokens in +(\S+) seconds" for part in ("encoded", "decoded")]
                flags = *flags, "--predict", tokens - 1, *self._drafting[setting]
                found = self._build.run("llama-speculative-simple", *flags, find=patterns)
                parts = [(int(count), float(seconds)) for count, seconds in found]
        if parts[0][0] != len(prompt):
            warnings.warn(f"llama.cpp makes {parts[0][0]} tokens of a prompt of {len(prompt)}", stacklevel=1)
        return Speeds(*(count / max(seconds, 1e-6) for count, seconds in parts))
