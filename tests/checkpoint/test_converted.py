"""GGUF files that llama.cpp's own converter wrote.

Each file in `converted/` is a tiny random model that transformers saved in bfloat16, and that
`convert_hf_to_gguf.py --outtype bf16` (commit f5e6915) converted with `tiny.byte_tokenizer` as a vocabulary
of the kind "gpt-2". `expected.json` has transformers' float32 scores of one prompt on the originals.
"""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close

from specfast import Engine

FOLDER = Path(__file__).with_name("converted")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["scores"])
def test_scores_equal_those_of_the_original(name):
    with Engine(FOLDER / f"{name}.gguf", draft=None, device="cpu", dtype="float32") as engine:
        assert_close(engine.score(EXPECTED["prompt"]), EXPECTED["scores"][name], rtol=0, atol=2e-4)
