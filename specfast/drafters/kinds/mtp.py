"""Drafts with the multi-token prediction (MTP) layer that a checkpoint of Qwen3.5 or later brings along.

As in EAGLE-3, its position t pairs the target's hidden state at t with token t + 1, and a drafted node takes
its parent's output instead. It shares the target's embedding and head.
"""

from dataclasses import replace

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import model_tensors
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.tensors import StoredTensor, check_tensors
from specfast.drafters.kinds.eagle3 import Eagle, Eagle3Spec, EagleWeights
from specfast.drafters.kinds.trained import TrainedConfig
from specfast.drafters.registry import DrafterSpec
from specfast.loader.loader import Loader
from specfast.models.config import MTP
from specfast.models.layers.attention import AttentionConfig
from specfast.models.shapes import renamed
from specfast.models.stored import StoredMatrix, StoredNorm, WeightReader, shapes_read_by
from specfast.models.weights import read_layers


class MtpSpec(Eagle3Spec):
    def find_tensors(self, files: ModelFiles) -> dict[str, StoredTensor]:
        shapes = shapes_read_by(self.read)
        found = renamed(_mtp_tensors(files), self.config.decoder)
        found = merge_quantized(files.name, found, shapes, self.config.decoder.quantization)
        check_tensors(f"the MTP layer of {files.name}", found, shapes)
        return found

    def read(self, reader: WeightReader) -> EagleWeights[StoredMatrix, StoredNorm]:
        return EagleWeights(
            *read_layers(self.config.decoder, reader),
            embedding=None,
            head=None,
            fc=self.fc(reader, states=2),
            aux_norms=[],
            embedding_norm=self.norm(reader, "pre_fc_norm_embedding"),
            feature_norm=self.norm(reader, "pre_fc_norm_hidden"),
        )


def _mtp_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    tensors = model_tensors(files)
    return {name.removeprefix(MTP): tensors[name] for name in tensors if name.startswith(MTP)}


def has_mtp(loader: Loader) -> bool:
    return loader.config.is_recurrent and any(name.startswith("fc.") for name in _mtp_tensors(loader.files))


def open_mtp(loader: Loader) -> DrafterSpec:
    target = loader.config
    layer = replace(target.layers[0], mixer=target.of_kind(AttentionConfig)[0])
    config = TrainedConfig(replace(target, layers=(layer,)), target, [len(target.layers)])
    return MtpSpec.open(
        loader.files,
        loader,
        config,
        drafter=Eagle,
        prefix_cache=loader.prefix_cache,
        norm_output=True,
        fuses_input=True,
    )
