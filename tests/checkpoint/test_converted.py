"""Files that llama.cpp's own converter wrote, and exports of NVIDIA's own Model Optimizer.

Each file in `converted/` is a tiny random model that transformers saved in bfloat16, and that
`convert_hf_to_gguf.py --outtype bf16` (commit f5e6915) converted with `tiny.byte_tokenizer` as a vocabulary
of the kind "gpt-2". `expected.json` has transformers' float32 scores of one prompt on the originals.
Qwen3-VL's experts were first transposed, as the published ones are.
`mtp-qwen3-next.gguf` was written with `--mtp`.

`modelopt/` has such models as modelopt 0.49 quantised and exported them. Their expected scores are
transformers' on the weights as modelopt decodes them. `gemma4-nvfp4.gguf` and `qwen3.5-moe-mixed.gguf` were
converted from such exports, and `gpt-oss-mxfp4.gguf` from `exports.gpt_oss_in_mxfp4`. These three were
written without `--outtype`.
"""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close

from specfast import Engine, ModelError
from specfast.backends.formats import FLOAT8, NVFP4
from specfast.models.opening import open_model
from tests import tiny

FOLDER = Path(__file__).with_name("converted")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
MODELOPT = FOLDER.with_name("modelopt")
MODELOPT_SCORES = json.loads((MODELOPT / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["scores"])
def test_scores_equal_those_of_the_original(name):
    with Engine(FOLDER / f"{name}.gguf", draft=None, device="cpu", dtype="float32") as engine:
        assert_close(engine.score(EXPECTED["prompt"]), EXPECTED["scores"][name], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", MODELOPT_SCORES)
def test_an_export_of_modelopt(name):
    with Engine(MODELOPT / name, draft=None, device="cpu", dtype="float32") as engine:
        assert_close(engine.score(EXPECTED["prompt"]), MODELOPT_SCORES[name], rtol=0, atol=2e-4)


def test_fp8_and_nvfp4_keep_their_codes_in_a_gguf_file():
    model = FOLDER / "qwen3.5-moe-mixed.gguf"
    layer = tiny.core(model, draft=None, device="cpu").target.decoder.weights.layers[0]
    assert (layer.mixer.qkv.format, layer.mixer.out.format, layer.mlp.up.format) == (FLOAT8, FLOAT8, NVFP4)


def test_an_mtp_layer_in_a_file_of_its_own_drafts(tmp_path, caplog):
    model = tmp_path / "Next-80B-UD-Q4_K_XL.gguf"
    model.symlink_to(FOLDER / "qwen3-next.gguf")
    (tmp_path / "mtp-Other-80B-Q8_0.gguf").symlink_to(FOLDER / "mtp-qwen3-next.gguf")
    assert "mtp.fc.weight" not in open_model(model).tensors
    (tmp_path / "mtp-Next-80B-BF16.gguf").touch()
    assert "mtp.fc.weight" not in open_model(model).tensors and "without an MTP layer" in caplog.text
    (mtp := tmp_path / "mtp-Next-80B-Q8_0.gguf").symlink_to(FOLDER / "mtp-qwen3-next.gguf")
    with Engine(model, device="cpu") as engine:
        drafted, plain = (engine.generate("a", speculate=n, max_new_tokens=9) for n in (2, 0))
        assert engine.drafter_name == "mtp" and drafted.stats.drafted and drafted.token_ids == plain.token_ids
    with pytest.raises(ModelError, match="only an MTP layer: put it beside its model"):
        Engine(mtp)
