"""GGUF files that llama.cpp's own converter wrote.

Each file in `converted/` is a tiny random model that transformers saved in bfloat16, and that
`convert_hf_to_gguf.py --outtype bf16` (commit f5e6915) converted with `tiny.byte_tokenizer` as a vocabulary
of the kind "gpt-2". `expected.json` has transformers' float32 scores of one prompt on the originals.
Qwen3-VL's experts were first transposed, as the published ones are.
`mtp-qwen3-next.gguf` was written with `--mtp`.
"""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close

from specfast import Engine, ModelError
from specfast.models.opening import open_model

FOLDER = Path(__file__).with_name("converted")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["scores"])
def test_scores_equal_those_of_the_original(name):
    with Engine(FOLDER / f"{name}.gguf", draft=None, device="cpu", dtype="float32") as engine:
        assert_close(engine.score(EXPECTED["prompt"]), EXPECTED["scores"][name], rtol=0, atol=2e-4)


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
