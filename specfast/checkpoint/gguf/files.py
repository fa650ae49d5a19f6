"""Presents a GGUF file as the checkpoint that it was converted from: a config and named tensors."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.architectures import Architecture, find_model_type
from specfast.checkpoint.gguf.header import Header, read_header
from specfast.checkpoint.gguf.search import mtp_file
from specfast.checkpoint.gguf.tensors import GgufTensor, with_factors
from specfast.checkpoint.shards import read_tensors
from specfast.checkpoint.tensors import StoredTensor
from specfast.errors import ModelError, one_line
from specfast.utils.logging import log

# As in llama.cpp, a token with one of these spellings ends an answer, whatever the file says of it.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|end_of_text|>"),
    *("<|endoftext|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "</s>", "<EOT>", "_<EOT>", "[EOT]"),
    *("[EOS]", "[e~[", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    # These pad an infilled text, and start another repository or file.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"),
}
# Each of these is no end beside the other token. Harmony ends only a message so, and to Gemma it is HTML.
_NO_END_BESIDE = {"<|end|>": "<|return|>", "</s>": "<eos>"}
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# Each key of a generation config has its key below general.sampling.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _read(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return read_header(file, str(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from error


def _settings(metadata: Fields) -> Fields:
    """Returns the keys of the file's architecture, without their prefix."""
    prefix = f"{metadata.get('general.architecture')}."
    own = {
        key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)
    }
    return Fields(own, metadata.model)


def _tensors(
    architecture: Architecture, settings: Fields, headers: Mapping[Path, Header]
) -> dict[str, StoredTensor]:
    found = {
        entry.name: GgufTensor.of(path, entry, header.data_start)
        for path, header in headers.items()
        for entry in header.entries
        if not entry.name.startswith(architecture.ignored)
    }
    return architecture.tensors(settings, with_factors(found))


def _mtp_beside(model: Path, architecture: Architecture) -> dict[str, StoredTensor]:
    """Returns the tensors of the MTP layer in a file of its own, if the model has one that can be read."""
    if not (path := mtp_file(model)):
        return {}
    try:
        header = _read(path)
        metadata = Fields(header.metadata, str(path))
        if metadata.get("general.architecture") != architecture.name:
            raise metadata.refuse(f"its architecture is not {architecture.name}")
        tensors = _tensors(architecture, _settings(metadata), {path: header})
    except ModelError as error:
        log.warning("going on without an MTP layer: %s", error)
        return {}
    return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}


class GgufFiles(ModelFiles):
    def __init__(self, name: str, shards: list[Path], architectures: Mapping[str, Architecture]) -> None:
        """`architectures` has those that are supported, by the model_type of their checkpoints."""
        self.name = name
        self.folder = shards[0].parent
        self.cached = True
        self.opened_at = time.time()
        self._shards = shards
        headers = {path: _read(path) for path in shards}
        self.metadata = metadata = Fields(headers[shards[0]].metadata, name)
        model_type = find_model_type(architectures, metadata)
        if (count := metadata.size("split.count", 1, least=0) or 1) != len(shards):
            raise metadata.refuse(
                f"it is one of {count} shards: their names must end like -00001-of-{count:05}.gguf"
            )
        settings = _settings(metadata)
        architecture = architectures[model_type]
        self.tensors = _tensors(architecture, settings, headers)
        if architecture.has_mtp and "mtp.fc.weight" not in self.tensors:
            self.tensors |= _mtp_beside(shards[0], architecture)
        elif architecture.has_mtp and not any(key.startswith("model.layers.") for key in self.tensors):
            raise metadata.refuse(
                "it is only an MTP layer: put it beside its model, which then drafts with it"
            )
        if (embedding := self.tensors.get(architecture.original_name(settings, "token_embd.weight"))) is None:
            raise metadata.refuse("it has no token_embd.weight, so it is no whole model")
        tokens = self.listed("tokens")
        spelled = {token: index for index, token in enumerate(tokens) if token in _END_SPELLINGS}
        self.spelled_ends = [spelled[token] for token in spelled if _NO_END_BESIDE.get(token) not in spelled]
        ends = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES]
        ends += self.listed("eos_token_ids") + self.spelled_ends  # Ollama writes that list.
        self._config = architecture.config(settings, self.tensors) | {
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [token for token in ends if token is not None],
        }

    def listed(self, name: str) -> list[Any]:
        """Returns one of the tokenizer's lists, or an empty one."""
        found = self.metadata.get(f"tokenizer.ggml.{name}", [])
        if not isinstance(found, list):
            raise self.metadata.refuse(f"tokenizer.ggml.{name} in its metadata must be a list")
        return found

    def json(self, name: str) -> dict[str, Any]:
        return {"config.json": self._config, "generation_config.json": self._generation_config()}.get(
            name, {}
        )

    def _generation_config(self) -> dict[str, Any]:
        config = {}
        for name, key in _SAMPLING.items():
            if (value := self.metadata.get(f"general.sampling.{key}")) is not None:
                # The file has float32, in which 0.6 is not the 0.6 that a user would type.
                config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
        # The converter copies a penalty even from a config that does not sample.
        samples = bool(config.keys() - {"repetition_penalty"})
        return config | {"do_sample": samples, "suppress_tokens": self.listed("suppress_tokens")}

    def weights(self) -> list[Path]:
        return self._shards

    def find(self, name: str) -> None:
        """Finds nothing, since the files beside a GGUF need not be its own."""

    local = find


def model_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    """Returns the tensors of a model in files of any kind."""
    return files.tensors if isinstance(files, GgufFiles) else read_tensors(files)
