"""Lists the tensors that a decoder needs, and finds them in a checkpoint."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache, partial

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import GgufFiles, model_tensors
from specfast.checkpoint.lora_experts import Experts
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.quantized.stacks import merge_stacks
from specfast.checkpoint.tensors import StoredTensor, check_tensors, text_model
from specfast.models.config import ModelConfig
from specfast.models.layers.moe import MoeConfig
from specfast.models.stored import placeholder, shapes_read_by
from specfast.models.weights import HEAD, read_weights

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


@lru_cache(maxsize=2)  # A start asks several times, and a model with experts has tens of thousands.
def tensor_shapes(config: ModelConfig) -> Mapping[str, tuple[int, ...]]:
    """Returns each tensor's shape by its name, without the base."""
    return shapes_read_by(lambda reader: read_weights(config, reader, config.vocabulary))


def estimated_tensors(config: ModelConfig) -> dict[str, StoredTensor]:
    """Returns placeholders for a checkpoint's tensors, each in the smallest format that the config allows."""

    @cache
    def estimated(name: str, shape: tuple[int, ...]) -> StoredTensor:
        quantization = config.quantization if len(shape) == 2 else None
        return placeholder(
            shape, quantization.smallest_for(name.removesuffix(".weight")) if quantization else None
        )

    # A layer's experts are taken to be alike, which spares matching tens of thousands of names.
    tensors = {
        name: estimated(_EXPERT_NUMBER.sub("*", name), shape) for name, shape in tensor_shapes(config).items()
    }
    if config.tied:
        tensors[HEAD] = tensors[f"{config.names.embedding}.weight"]
    return tensors


def renamed(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Lets each kind of sublayer bring its tensors into the form that it reads."""
    tensors = merge_stacks(tensors, config.quantization)
    for sublayer in dict.fromkeys(config.sublayers):
        tensors = sublayer.renamed(tensors)
    return dict(tensors)


def find_tensors(files: ModelFiles, config: ModelConfig) -> dict[str, StoredTensor]:
    """Returns the tensors that `tensor_shapes` lists, after checking every name and shape."""
    found = text_model(model_tensors(files))
    found = renamed(
        {name: tensor for name, tensor in found.items() if not name.startswith(config.names.ignored)}, config
    )
    base = config.names.base if any(name.startswith(config.names.base) for name in found) else ""
    shapes = {name if name == HEAD else base + name: shape for name, shape in tensor_shapes(config).items()}
    found = merge_quantized(files.name, found, shapes, config.quantization)
    tensors = {name: tensor for name, tensor in found.items() if not name.endswith(config.names.buffers)}
    transposed = f"{base}{config.names.layers}." if config.names.transposed else ""
    if transposed and not isinstance(files, GgufFiles):  # Quantisers and converters turn their matrices.
        for name, tensor in tensors.items():
            if name.startswith(transposed) and len(tensor.shape) == 2 and not tensor.quant_state:
                tensors[name] = tensor.transpose()
    embedding = f"{base}{config.names.embedding}.weight"
    if config.tied and (either := tensors.get(embedding) or tensors.get(HEAD)):
        tensors = {embedding: either, HEAD: either, **tensors}
    if files.adapter:
        counts = frozenset(moe.experts for moe in config.of_kind(MoeConfig))
        experts = Experts(counts, config.hidden, partial(renamed, config=config))
        tensors = files.adapter.merge(
            tensors, config.names.base, base, transposed, experts, config.names.ignored
        )
    check_tensors(files.name, tensors, shapes)
    return {name.removeprefix(base): tensor for name, tensor in tensors.items()}
