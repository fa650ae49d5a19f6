"""Runs llama.cpp or its fork ik_llama.cpp as a peer, through the programs of a build."""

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

from peers.base import Speeds
from specfast import SettingError, SpecfastError

Folder = Annotated[
    Path | None, typer.Option("--llama-cpp", help="The folder of a llama.cpp build.", file_okay=False)
]
IkFolder = Annotated[
    Path | None, typer.Option("--ik-llama-cpp", help="The folder of an ik_llama.cpp build.", file_okay=False)
]
PeerSettings = Annotated[
    list[str] | None,
    typer.Option(help="Let only this setting of a peer, such as 'drafting 3', compete. Can be repeated."),
]

# What its system_info calls the instructions of each of our sets.
_FEATURES = {
    "zen4": ("AVX512", "AVX512_VNNI"),
    "avx512vnni": ("AVX512", "AVX512_VNNI"),
    "avx512": ("AVX512",),
    "avxvnni": ("AVX2", "FMA", "F16C", "AVX_VNNI"),
    "avx2": ("AVX2", "FMA", "F16C"),
    "neon": ("NEON", "DOTPROD"),
}
_FLAGS = "--top-k 0 --top-p 1 --min-p 0 --ignore-eos --no-escape"
_TIMED = r"eval time = +(\S+) ms / +(\d+) "
_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"


class Build:
    project = "llama.cpp"
    plain = ("llama-completion", "--no-conversation")

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder = folder / "bin" if (folder / "bin").is_dir() else folder
        self._threads = threads

    def run(self, program: str, *arguments: object, find: Sequence[str]) -> list[tuple[str, ...]]:
        """Runs a program, and returns the groups of each pattern's last match in its output."""
        if not (path := self._folder.resolve() / program).is_file():
            raise SettingError(f"there is no {path}: build that target of {self.project}")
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

        brief = "--model", gguf, "--ctx-size", 256, "--prompt", "a", "--predict", 1
        ((info,),) = self.run(*self.plain, *brief, find=["system_info:(.*)"])
        wanted = _FEATURES.get(instruction_sets()[0], ())
        if lacking := [name for name in wanted if f" {name} = 1" not in info]:
            raise SettingError(
                f"the {self.project} in {self._folder} does not use this processor's {', '.join(lacking)}:"
                " build it with -DGGML_NATIVE=ON"
            )

    def divergence(self, gguf: Path, windows: torch.Tensor, logprobs: torch.Tensor) -> tuple[float, float]:
        """Returns the mean KL divergence from `logprobs`, which are float32's, and the perplexity."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(b"_logits_" + struct.pack("3i", windows.shape[1], logprobs.shape[1], len(windows)))
            file.write(windows.int().numpy().tobytes())
            for row in logprobs:  # 16 bits for the 16 nats below the likeliest token
                least = float(row.max()) - 16
                step = 16 / 65535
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


class IkBuild(Build):
    project = "ik_llama.cpp"
    plain = ("llama-cli", "--no-warmup")


class LlamaCpp:
    fixed: Sequence[str] = ("plain",)
    loading = "--load-mode none"  # It decodes faster from memory of its own than from a mapped file.

    def __init__(self, build: Build, tokenizer: Any, options: dict[str, Any]) -> None:
        self._build = build
        self._tokenizer = tokenizer
        gguf = options["gguf"]
        draft = options["draft_gguf"]
        temperature = options["temperature"]
        self.description = Path(gguf).name + (f", drafting by {Path(draft).name}" if draft else "")
        self._common = ["--model", gguf, "--temp", temperature, "--seed", options["seed"] % 2**31]
        self._common += _FLAGS.split()
        self._drafting = {
            name: [*flags.split(), *(("--model-draft", draft) if "drafting" in name else ())]
            for name, flags in self._settings(temperature).items()
            if draft or "drafting" not in name
        }
        self.candidates: Sequence[str] = options["peer_setting"] or list(self._drafting)
        if unknown := [name for name in self.candidates if name not in self._drafting]:
            raise SettingError(f"{build.project} has no setting {unknown[0]!r}, only {list(self._drafting)}")

    def _settings(self, temperature: float) -> dict[str, str]:
        """Returns the flags of each setting. Those with "drafting" in their names need the draft model."""
        sampling = "--spec-draft-sampling probabilistic " if temperature else ""
        most = f"{sampling}--spec-draft-n-max"
        return {
            "lookup": f"--spec-type ngram-simple {_LOOKUP}",
            **{f"drafting {length}": f"--spec-type draft-simple {most} {length}" for length in (1, 2, 3, 5)},
            "drafting up to 7": f"--spec-type draft-simple {most} 7 --spec-draft-p-min 0.5",
            "lookup and drafting 3": f"--spec-type ngram-simple,draft-simple {most} 3 {_LOOKUP}",
        }

    def run(self, setting: str, prompt: list[int], tokens: int) -> Speeds:
        start = self._tokenizer.encode("")  # The peer adds these tokens by itself.
        text = self._tokenizer.decode(prompt[len(start) :] if prompt[: len(start)] == start else prompt)
        room = len(prompt) + tokens + 64
        with tempfile.NamedTemporaryFile() as file:
            file.write(f"{text}\n".encode())  # It drops one line end.
            file.flush()
            flags = (
                *self._common,
                *self.loading.split(),
                "--file",
                file.name,
                "--ctx-size",
                room,
                "--batch-size",
                room,
            )
            parts = self._timed(setting, flags, tokens)
        if parts[0][0] != len(prompt):
            message = f"{self._build.project} makes {parts[0][0]} tokens of a prompt of {len(prompt)}"
            warnings.warn(message, stacklevel=1)
        return Speeds(*(count / max(seconds, 1e-6) for count, seconds in parts))

    def _timed(self, setting: str, flags: Sequence[object], tokens: int) -> list[tuple[int, float]]:
        """Returns the tokens and the seconds of the prompt and of the answer."""
        if setting == "plain":
            patterns = [f"prompt {_TIMED}tokens", f"{_TIMED}runs"]
            found = self._build.run(
                "llama-completion", *flags, "--predict", tokens, "--no-conversation", find=patterns
            )
            return [(int(count), float(ms) / 1e3) for ms, count in found]
        patterns = [rf"{part} +(\d+) tokens in +(\S+) seconds" for part in ("encoded", "decoded")]
        flags = *flags, "--predict", tokens - 1, *self._drafting[setting]  # It goes one token past the limit.
        found = self._build.run("llama-speculative-simple", *flags, find=patterns)
        return [(int(count), float(seconds)) for count, seconds in found]


class IkLlamaCpp(LlamaCpp):
    loading = "--run-time-repack"

    def _settings(self, temperature: float) -> dict[str, str]:
        draft = "--spec-type draft:n_max={},p_min={}".format
        lookup = "--spec-type ngram-simple:n_max=4,ngram_size_n=3,ngram_size_m=4"
        return {
            "lookup": lookup,
            "suffix tree": "--spec-type suffix:n_max=8,suffix_min_match_len=2",
            **{f"drafting {length}": draft(length, 0) for length in (2, 3, 5, 7)},
            "drafting up to 7": draft(7, 0.5),
            "drafting, autotuned": f"{draft(4, 0)} --spec-autotune",
            "lookup and drafting 3": f"{lookup} {draft(3, 0)}",
        }

    def _timed(self, setting: str, flags: Sequence[object], tokens: int) -> list[tuple[int, float]]:
        flags = *flags, "--predict", tokens, *self._drafting.get(setting, ())
        patterns = [f"main: prompt {_TIMED}tokens", f"main: +{_TIMED}tokens"]
        (read, prompt), (written, answer) = self._build.run("llama-cli", *flags, find=patterns)
        # It counts the first token, whose time is the prompt's.
        return [(int(prompt), float(read) / 1e3), (int(answer) - 1, float(written) / 1e3)]
