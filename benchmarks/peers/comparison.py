"""Runs the peers that --against names beside the engine."""

from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from results import OURS

from peers.base import Peer, tune
from peers.hugging_face import Transformers
from peers.llama_cpp import Build, IkBuild, IkLlamaCpp, LlamaCpp
from specfast import PromptError, SettingError
from specfast.backends.select import pick_threads
from specfast.engine.core import EngineCore
from specfast.text.prompt_files import Conversation

# Each of these peers has the option that names its folder, and its classes.
BUILT = {"ik_llama.cpp": ("ik_llama_cpp", IkBuild, IkLlamaCpp), "llama.cpp": ("llama_cpp", Build, LlamaCpp)}
_NAMES = (*BUILT, "transformers")
_TUNING_TOKENS = 32


class Comparison:
    """Holds the peers. Without any, its methods do nothing."""

    def __init__(self, options: dict[str, Any]) -> None:
        """Checks the flags, before any model loads."""
        self._options = options
        self._threads = pick_threads(options["threads"], parallel=False)
        self._names = [name.strip() for name in options["against"].split(",")] if options["against"] else []
        self.peers: dict[str, Peer] = {}
        self._settings: dict[str, list[str]] = {}
        self._prompts: list[list[int]] = []
        self._builds: dict[str, Build] = {}
        if unknown := [name for name in self._names if name not in _NAMES]:
            raise SettingError(f"--against takes {', '.join(_NAMES)}, not {unknown[0]!r}")
        for name, (option, build, _) in BUILT.items():
            flag = "--" + option.replace("_", "-")
            if name in self._names:
                if not (options[option] and options["gguf"]):
                    raise SettingError(f"--against {name} needs {flag} FOLDER and --gguf FILE")
                self._builds[name] = build(Path(options[option]), self._threads)
                self._builds[name].check(options["gguf"])
            elif options[option]:
                raise SettingError(f"{flag} goes with --against {name}")
        if not self._builds and (options["gguf"] or options["draft_gguf"]):
            raise SettingError("--gguf and --draft-gguf go with --against llama.cpp or ik_llama.cpp")

    def start(
        self,
        engine: EngineCore,
        device: torch.device,
        settings: dict[str, Any],
        conversations: list[Conversation],
    ) -> None:
        """Loads each peer, and finds its best setting on the shorter half of the prompts to be reported.
        Other prompts can favour a setting that is a tenth slower on these."""
        if not self._names:
            return
        for name, build in self._builds.items():
            self.peers[name] = BUILT[name][2](build, engine.text_tokenizer, self._options)
        if "transformers" in self._names:
            torch.set_num_threads(self._threads)
            drafts = engine.speculator and engine.speculator.draft_model
            draft = str(engine.drafter_name) if drafts else None
            self.peers["transformers"] = Transformers(self._options, draft, device)
        for conversation in conversations:
            with suppress(PromptError):  # it is skipped with a warning when its turn comes
                prompt = conversation.prompt([], engine.text_tokenizer)
                self._prompts.append(engine.encoder.encode(prompt, settings["chat_template_kwargs"], room=1))
        short = [prompt for prompt in self._prompts if len(prompt) <= median(map(len, self._prompts))]
        for name, peer in self.peers.items():
            self._settings[name] = tune(peer, short, min(settings["max_new_tokens"], _TUNING_TOKENS))

    def answer(self, prompt: list[int], tokens: int) -> dict[str, dict[str, float]]:
        """Returns the tokens per second by peer and setting."""
        return {
            name: {setting: peer.run(setting, prompt, tokens).answer for setting in self._settings[name]}
            for name, peer in self.peers.items()
            if tokens > 1
        }

    def prefill(self, engine: EngineCore, repeats: int) -> dict[str, list[float]]:
        """Returns each engine's prefill speeds. Only greedy runs time them, as sampling changes nothing."""
        length = self._options["prompt_tokens"]
        if not self.peers or self._options["temperature"] or engine.max_context < length + 2:
            return {}
        prompt = list(islice(cycle(token for tokens in self._prompts for token in tokens), length))
        speeds: dict[str, list[float]] = {name: [] for name in (OURS, *self.peers)}
        for _ in range(repeats):
            stats = engine.generate(prompt, max_new_tokens=1, speculate=0).stats
            speeds[OURS].append(length / stats.time_to_first_token)
            for name, peer in self.peers.items():
                speeds[name].append(peer.run("plain", prompt, 2).prompt)
        return speeds
