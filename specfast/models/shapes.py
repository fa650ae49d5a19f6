"""Lists the tensors that a decoder needs, and finds them in a checkpoint."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import GgufFiles, model_tensors
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.tensors import Index, StoredTensor, check_tensors, text_model
from specfast.models.config import ModelConfig
from specfast.models.layers.base import Shapes, linear_shapes

HEAD = "lm_head.weight"
MTP = "mtp."  # The prefix of the tensors of a built-in drafter.


def layer_shapes(config: ModelConfig) -> Shapes:
    names = config.names
    shapes = Shapes()
    for index, layer in enumerate(config.layers):
        within = layer.mixer.shapes(config.hidden) | layer.mlp.shapes(config.hidden)
        for norm, pair in ((layer.input_norm, names.input_norms), (layer.result_norm, names.result_norms)):
            for name in pair:
                within |= norm.shapes(name, config.hidden) if norm else {}
        shapes |= {f"{names.layers}.{index}.{name}": shape for name, shape in within.items()}
    return shapes


def tensor_shapes(config: ModelConfig) -> Shapes:
    """Returns each tensor's shape by its name, without the base."""
    names = config.names
    width = config.embedding_width or config.hidden
    shapes: Shapes = dict.fromkeys((f"{names.embedding}.weight", HEAD), (config.vocabulary, width))
    if names.positions:
        shapes |= linear_shapes(names.positions, names.first_position + config.context, config.hidden)
    if config.embedding_width:
        inward, outward = names.projections
        shapes |= linear_shapes(inward, config.hidden, width) | linear_shapes(outward, width, config.hidden)
    if config.final_norm:
        shapes |= config.final_norm.shapes(names.norm, config.hidden)
    return shapes | layer_shapes(config)


def renamed(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Lets each kind of sublayer bring its tensors into the form that it lists."""
    for sublayer in dict.fromkeys(config.sublayers):
        tensors = sublayer.renamed(tensors)
    return dict(tensors)


def find_tensors(files: ModelFiles, config: ModelConfig) -> dict[str, StoredTensor]:
    """Returns the tensors that `tensor_shapes` lists, after checking every name and shape."""
    names = config.names
    found = text_model(model_tensors(files))
    found = renamed({name: tensor for name, tensor in found.items() if not name.startswith(MTP)}, config)
    base = names.base if any(name.startswith(names.base) for name in found) else ""
    shapes = {name if name == HEAD else base + name: shape for name, shape in tensor_shapes(config).items()}
    found = merge_quantized(files.name, found, shapes, config.quantization)
    tensors = {name: tensor for name, tensor in found.items() if not name.endswith(names.buffers)}
    transposed = f"{base}{names.layers}." if names.transposed else ""
    if transposed and not isinstance(files, GgufFiles):  # Quantisers and converters turn their matrices.
        for name, tensor in tensors.items():
            if name.startswith(transposed) and len(tensor.shape) == 2 and not tensor.quant_state:
                tensors[name] = tensor.transpose()
    embedding = f"{base}{names.embedding}.weight"
    if config.tied and (either := tensors.get(embedding) or tensors.get(HEAD)):
        tensors = {embedding: either, HEAD: either, **tensors}
    if files.adapter:
        tensors = files.adapter.merge(tensors, names.base, base, transposed)
    check_tensors(files.name, tensors, shapes)
    return {name.removeprefix(base): tensor for name, tensor in tensors.items()}


def placeholders(
    shapes: Shapes, config: ModelConfig, fill: Callable[[list[int]], Tensor] = torch.empty
) -> dict[str, StoredTensor]:
    """Returns tensors with no file behind them, for sizing a model before it is downloaded."""

    def read(index: Index) -> Tensor:
        return fill([part.stop - part.start for part in index])

    tensors = {name: StoredTensor.whole(read, "BF16", shape) for name, shape in shapes.items()}
    if config.tied and HEAD in tensors:
        tensors[HEAD] = tensors[f"{config.names.embedding}.weight"]
    return tensors
