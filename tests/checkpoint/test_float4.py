"""The readers of MXFP4 and NVFP4: the codes, scales and factors that they hand to a back end."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specfast import Engine, ModelError
from specfast.backends.formats import E2M1, MXFP4, NVFP4
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.header import read_header
from specfast.checkpoint.gguf.tensors import GgufTensor, with_factors
from specfast.checkpoint.quantized.config import Quantization
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.quantized.stacks import merge_stacks
from specfast.checkpoint.shards import read_tensors
from specfast.checkpoint.tensors import StackedTensor
from specfast.models.families import read_config
from tests import tiny
from tests.checkpoint import exports


def stored(folder, tensors):
    (folder / "config.json").write_text("{}")
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return read_tensors(ModelFiles(folder))


def assert_holds(parts, expected, format):
    """Checks the values of some matrices on top of each other, and what their codes stand for."""
    source = StackedTensor(*parts)
    assert all(part.layout.format == format for part in parts)
    assert_close(source[:], expected)
    codes, (scales,) = source.codes(slice(1, None))
    assert scales.dtype == format.dtype
    scales = scales.float() * source.factors[1:, None] if format.factored else 2 ** (scales.float() - 127)
    decoded = torch.tensor(E2M1)[codes.long()] * scales.repeat_interleave(format.group_size, 1)
    assert_close(decoded, expected[1:])


@pytest.mark.parametrize("name", ["up", "up_blocks"])
def test_the_stacks_of_gpt_oss(tmp_path, name):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 10, 4), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    merged = merge_stacks(stored(tmp_path, {f"{name}_blocks": blocks, f"{name}_scales": scales}), None)
    assert merged.keys() == {"up"}
    assert_close(merged["up"][:], expected)
    for first in (0, 1):
        parts = [each.cut(0, slice(first, None, 2)).cut(1, slice(32, 96)) for each in merged["up"].unstack()]
        assert_holds(parts, expected[:, first::2, 32:96].flatten(0, 1), MXFP4)


@pytest.mark.parametrize("modelopt", [True, False])
def test_each_channel_keeps_its_factor(tmp_path, modelopt):
    torch.manual_seed(0)
    made = {name: exports.nvfp4(modelopt)[1]((6, 64)) for name in "qk"}
    tensors = {f"{name}.{part}": each for name in made for part, each in made[name][0].items()}
    shapes = {f"{name}.weight": (6, 64) for name in made}
    merged = merge_quantized("", stored(tmp_path, tensors), shapes, Quantization(NVFP4, "modelopt"))
    assert merged.keys() == shapes.keys()
    parts = merged["q.weight"].cut(0, slice(1, None, 2)), merged["k.weight"].cut(0, slice(2, 4))
    expected = torch.cat([made["q"][1][1::2], made["k"][1][2:4]])
    assert_holds([part.cut(1, slice(16, 64)) for part in parts], expected[:, 16:], NVFP4)


@pytest.mark.parametrize("format", [MXFP4, NVFP4])
def test_the_blocks_of_gguf(tmp_path, format):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType["NVFP4" if format.factored else "MXFP4"]
    blocks = np.random.default_rng(0).integers(256, size=(2, 5, 3, gguf.GGML_QUANT_SIZES[kind][1]), dtype="B")
    factors = np.float32([0.3, 0.02] if format.factored else [1, 1])
    writer = gguf.GGUFWriter(path := Path(tmp_path, "m.gguf"), "llama")
    if format.factored:
        blocks[0, 1, 0, 0] = 0x7F
        writer.add_tensor("up_exps.scale", factors)
        writer.add_tensor("up_exps.input_scale", factors)
    else:
        blocks[..., 0] = 120 + blocks[..., 0] % 8
    writer.add_tensor("up_exps.weight", blocks.reshape(2, 5, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with path.open("rb") as file:
        header = read_header(file, "")
    found = {entry.name: GgufTensor.of(path, entry, header.data_start) for entry in header.entries}
    (tensor,) = with_factors(found).values()
    expected = torch.from_numpy(gguf.dequantize(blocks.reshape(2, 5, -1), kind) * factors[:, None, None])
    assert_holds(
        [each.cut(1, slice(32, None)) for each in tensor.stored()], expected[..., 32:].flatten(0, 1), format
    )


def test_modelopts_own_file_is_read_before_the_weights(target, tmp_path):
    def read(**settings):
        (model / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return read_config(ModelFiles(model)).quantization.smallest

    model = tiny.variant(target, tmp_path / "model")
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    assert read(quant_algo="FP8").bits == 8
    assert read(quant_algo="NVFP4") == read(quant_algo="MIXED_PRECISION", quantized_layers=layers) == NVFP4
    with pytest.raises(ModelError, match="modelopt's W4A8_AWQ is not supported"):
        read(quant_algo="MIXED_PRECISION", quantized_layers={**layers, "c": {"quant_algo": "W4A8_AWQ"}})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t, up: t.pop(f"{up}.weight_scale_2"), "lacks the tensor .*weight_scale_2"),
        (lambda t, up: t[f"{up}.weight_scale"].view(torch.uint8)[3].fill_(127), "NaN or negative"),
        (
            lambda t, up: t.update({f"{up}.weight": t[f"{up}.weight"][1:]}),
            r"weight does not fit.*U8 \[319, 64",
        ),
        (lambda t, up: t.pop(f"{up}.weight_scale"), "lacks the tensor .*weight_scale;"),
        (lambda t, up: t.pop(f"{up}.weight"), "lacks the tensor .*up_proj.weight;"),
        (lambda t, up: t[f"{up}.weight_scale_2"].fill_(torch.nan), "weight_scale_2 gives no finite scale"),
        (lambda t, up: t.update({f"{up}.pre_quant_scale": torch.ones(128)}), "account for.*pre_quant_scale"),
    ],
)
def test_a_damaged_export_is_named(tmp_path, change, cause):
    source = tiny.save_model(tmp_path / "source", tokenizer=None, **exports.SHAPE)
    model, _ = exports.export(source, tmp_path, *exports.nvfp4())
    damaged = tiny.variant(model, tmp_path / "damaged", lambda t: change(t, "model.layers.1.mlp.up_proj"))
    with pytest.raises(ModelError, match=cause):
        Engine(damaged, backend="reference", device="cpu")


@pytest.mark.parametrize("change", [lambda t: t[1:], lambda t: t[:, 1:], torch.flatten])
def test_a_stack_whose_scales_have_another_shape_is_named(tmp_path, change):
    blocks, scales = (torch.zeros(shape, dtype=torch.uint8) for shape in ((3, 10, 4, 16), (3, 10, 4)))
    with pytest.raises(ModelError, match=r"up has codes of the shape \[3, 10, 64\], which do not fit"):
        merge_stacks(stored(tmp_path, {"up_blocks": blocks, "up_scales": change(scales)}), None)
