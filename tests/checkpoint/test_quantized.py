"""GPTQ, AWQ, compressed-tensors and FP8 exports."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from specfast import Engine, ModelError, Tree
from specfast.backends.formats import MXFP4
from specfast.loader.packing import matrices
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.models.families import read_config
from specfast.models.opening import open_model
from tests import tiny
from tests.checkpoint import exports
from tests.engine.test_exactness import assert_exact
from tests.models.test_decoder import IDS, scores, transformers_scores

CASES = {
    "gptq": exports.gptq(),
    "gptq v2, 8 bits, by channel": exports.gptq(8, -1, v2=True),
    "gptq with desc_act": exports.gptq(size=128, desc_act=True),
    "gptq in groups of 16": exports.gptq(size=16, dtype=torch.bfloat16),
    "awq": exports.awq(),
    "w4a16": exports.compressed(),
    "w4a16 with zero points": exports.compressed(size=64, symmetric=False),
    "w8a16": exports.compressed(8, None),
    "w8a8": exports.compressed(8, None, packed=False),
    "fp8": exports.fp8(),
    "fp8 by channel": exports.fp8([1, 999]),
    "fp8 by block": exports.fp8([128, 128]),
    "mxfp4": exports.mxfp4(),
    "nvfp4": exports.nvfp4(),
}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source"), **exports.SHAPE)


def assert_as_wide(model, wide, **options):
    """Holds a model's scores against transformers' for the same values, and its speculation to be exact."""
    expected = transformers_scores(wide)
    for backend in ("cpu", "reference"):
        assert_close(scores(model, dtype="float32", backend=backend, **options), expected, rtol=0, atol=2e-4)
    assert (scores(model, **options) - expected).abs().mean() < 0.05  # The activations have 8 bits.
    engine = tiny.core(model, draft=model, device="cpu", **options)
    assert assert_exact(engine, IDS[:9], [Tree(9)], length=20)[0]
    return engine.target.decoder.weights


def assert_shards_hold_their_values(model, backend, ranks):
    files = open_model(model)
    for rank in range(ranks):
        spec = ModelSpec.estimate("", Shard(read_config(files), rank, ranks)).found_in(files, None)
        for matrix in matrices(spec.weights(267).layers):
            values = [
                torch.cat([each.parts[part][:] for each in matrix.pieces])
                for part in range(len(matrix.parts))
            ]
            x, out = torch.randn(2, values[0].shape[1]), torch.empty(2, len(values[0]))
            backend.linear(x, matrix.pack(backend), out, torch.tensor([2]))
            assert matrix.format.imported
            assert_close(
                out, torch.stack([x @ each.float().T for each in values]).prod(0), rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize(("case", "dtype"), [("awq", torch.float16), ("w4a16", torch.bfloat16)])
def test_scales_keep_their_type(source, tmp_path, case, dtype):
    """A GPU unpacks weights with float32 scales in up to a fifth more instructions."""
    files = open_model(exports.export(source, tmp_path, *CASES[case])[0])
    spec = ModelSpec.estimate("", Shard(read_config(files))).found_in(files, None)
    assert {matrix.format.dtype for matrix in matrices(spec.weights(267).layers)} == {dtype}


@pytest.mark.parametrize("case", CASES)
def test_an_export_keeps_its_codes(source, tmp_path, case):
    model, wide = exports.export(source, tmp_path, *CASES[case])
    for layer in assert_as_wide(model, wide).layers:
        assert all(
            each.format.imported and not each.rest
            for each in (layer.mixer.qkv, layer.mixer.out, layer.mlp.up, layer.mlp.down)
        )
        assert (layer.mlp.down.order is not None) == case.endswith(("desc_act", "of 16"))
    assert_shards_hold_their_values(model, tiny.exact_backend(), 4)


def test_projections_that_were_left_out(source, tmp_path, caplog):
    qkv = (
        assert_as_wide(*exports.export(source, tmp_path / "k", *exports.awq(), skip="k_proj"))
        .layers[0]
        .mixer.qkv
    )
    assert [piece.format.bits for _, piece in qkv.pieces()] == [4, 32, 4] and "held in" not in caplog.text
    assert_as_wide(*exports.export(source, tmp_path / "gate", *exports.awq(), skip="gate_proj"))
    assert "2 matrices of" in caplog.text


def test_an_early_gptq_checkpoint_has_a_config_of_its_own(source, tmp_path):
    model, wide = exports.export(source, tmp_path, *exports.gptq())
    (model / "config.json").write_text((source / "config.json").read_text())
    (model / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    (model / "model.safetensors").rename(model / "gptq_model-4bit-64g.safetensors")
    assert_as_wide(model, wide)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("gptq", lambda t: t.pop(f"{UP}.qzeros"), "lacks the tensor .*qzeros"),
        ("gptq", lambda t: t[f"{UP}.g_idx"].fill_(2), "g_idx does not fit"),
        ("gptq", lambda t: t[f"{UP}.bias"].fill_(2), "does not account for: .*bias"),
        ("awq", lambda t: t.update({f"{UP}.qweight": t[f"{UP}.qweight"][1:]}), "qweight does not fit"),
        ("awq", lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"][0]}), "scales does not fit"),
        ("w4a16", lambda t: t[f"{UP}.weight_shape"].fill_(2), "weight_shape does not fit"),
        (
            "w4a16",
            lambda t: t.update({f"{UP}.weight_scale": torch.ones(320, 3)}),
            "weight_scale does not fit",
        ),
        ("fp8", lambda t: t.pop(f"{UP}.weight_scale"), "lacks the tensor .*weight_scale"),
        ("fp8", lambda t: t[f"{UP}.weight"].view(torch.uint8)[3].fill_(255), "NaN"),
    ],
)
def test_an_inconsistent_export_is_named(source, tmp_path, case, change, cause):
    model, _ = exports.export(source, tmp_path, *CASES[case])
    with pytest.raises(ModelError, match=cause):
        Engine(tiny.variant(model, tmp_path / "changed", change), device="cpu")


@pytest.mark.parametrize("case", ["gptq", "gptq with desc_act", "fp8 by block", "nvfp4"])
def test_quantised_experts(tmp_path, case):
    shape = {**tiny.FAMILIES["qwen3-moe"], **exports.SHAPE, "hidden_size": 256, "moe_intermediate_size": 192}
    mlp = (
        assert_as_wide(*exports.export(tiny.save_model(tmp_path / "source", **shape), tmp_path, *CASES[case]))
        .layers[1]
        .mlp
    )
    assert mlp.up.format.imported == mlp.down.format.imported == ("desc_act" not in case)


@pytest.mark.parametrize(
    ("case", "transposed"),
    [("fp8 by block", False), ("fp8 by block", True), ("nvfp4", False), ("nvfp4", True)],
)
def test_quantised_experts_that_are_stacked(tmp_path, case, transposed):
    def stack(tensors):
        for part in {name.split(".", 7)[7] for name in tensors if ".experts." in name}:
            ending = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(part, f"_{part}")
            for fused, names in (("gate_up", ["gate", "up"]), ("down", ["down"])):
                experts = [
                    [tensors.pop(f"{prefix}.{e}.{name}_proj.{part}") for name in names] for e in range(3)
                ]
                whole = torch.stack(
                    [torch.cat([each[None] if not each.ndim else each for each in one]) for one in experts]
                )
                tensors[f"{prefix}.{fused}_proj{ending}"] = (
                    whole.mT.contiguous() if transposed and whole.ndim == 3 else whole
                )

    prefix = "model.layers.1.mlp.experts"
    shape = {**tiny.FAMILIES["qwen3-moe"], **exports.SHAPE, "num_experts": 3}
    source = tiny.save_model(
        tmp_path / "source", **shape | {"hidden_size": 256, "moe_intermediate_size": 128}
    )
    apart, _ = exports.export(source, tmp_path, *CASES[case])
    stacked = tiny.variant(apart, tmp_path / "stacked", stack)
    assert f"{prefix}.down_proj" in load_file(stacked / "model.safetensors")
    assert torch.equal(scores(stacked), scores(apart))

    def drop_scales(tensors):
        for name in [name for name in tensors if "down_proj_" in name]:
            del tensors[name]

    with pytest.raises(ModelError, match=r"down_proj is stored as .* without scales"):
        scores(tiny.variant(stacked, tmp_path / "unscaled", drop_scales))


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    mlp = assert_as_wide(*exports.gpt_oss_in_mxfp4(tmp_path)).layers[0].mlp
    assert mlp.up.format == mlp.down.format == MXFP4


def test_a_stack_of_gpt_oss_with_too_few_dimensions_is_named(tmp_path):
    bias = "model.layers.0.mlp.experts.gate_up_proj_bias"
    source = tiny.save_model(tmp_path / "source", tokenizer=None, **tiny.FAMILIES["gpt-oss"])
    model = tiny.variant(source, tmp_path / "model", lambda t: t.update({bias: t[bias].flatten()}))
    with pytest.raises(ModelError, match=r"gate_up_proj_bias has the shape \[370\]"):
        Engine(model)


def test_fp8_beside_nvfp4_in_qwen3_next(tmp_path):
    """As in modelopt's mixed precision, the mixers have FP8. The interleaved projections keep their codes."""

    def write(shape):
        return CASES["nvfp4" if 192 in shape else "fp8"][1](shape)

    widths = {
        "moe_intermediate_size": 192,
        "shared_expert_intermediate_size": 192,
        "linear_value_head_dim": 16,
    }
    source = tiny.save_model(tmp_path / "source", **tiny.RECURRENT["qwen3-next"] | exports.SHAPE | widths)
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    model, wide = exports.export(source, tmp_path, config, write)
    assert_close(scores(model, dtype="float32"), transformers_scores(wide), rtol=0, atol=2e-4)
    layer = tiny.core(model, device="cpu").target.decoder.weights.layers[0]
    assert (layer.mixer.qkv.format.scheme, layer.mlp.up.format.scheme) == ("float8", "float4")


@pytest.mark.parametrize("bits", [4, 8])
def test_zero_points_that_are_read_one_word_at_a_time(tmp_path, bits):
    """RoPE turns 8 channels of each head, which are read apart from the others."""
    shape = {**tiny.FAMILIES["phi3"], **exports.SHAPE, "head_dim": 32, "partial_rotary_factor": 0.25}
    source = tiny.save_model(tmp_path / "source", **shape)
    assert_as_wide(*exports.export(source, tmp_path, *exports.compressed(bits, 64, symmetric=False)))
