"""The tokenizer is the one in the checkpoint's files, whatever its class would make of them."""

import json

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from specfast import Engine
from specfast.checkpoint.files import ModelFiles
from specfast.text.tokenizer import load_tokenizer
from tests import tiny

TEXTS = ["Steps:\n\n1. a中", "  a b\tá ", "e\u0301 12345"]


def configured(source, folder, **changes):
    path = tiny.variant(source, folder) / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return folder


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_tokenizer_json_is_the_truth(tmp_path, target, name):
    folder = configured(target, tmp_path / "model", tokenizer_class=name)
    truth = Tokenizer.from_file(str(folder / "tokenizer.json"))
    truth.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)  # None of these classes has it.
    truth.save(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(ModelFiles(folder))
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    assert [tokenizer.encode(text) for text in TEXTS] == [truth.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("in_pipeline", [True, False])
@pytest.mark.parametrize("flag", [True, False, None])
def test_add_bos_token_decides_where_it_is_given(tmp_path, target, in_pipeline, flag):
    path = configured(target, tmp_path / "model", add_bos_token=flag) / "tokenizer.json"
    if not in_pipeline:
        path.write_text(json.dumps({**json.loads(path.read_text()), "post_processor": None}))
    ids = load_tokenizer(ModelFiles(path.parent)).encode("b")
    assert ids[:-1] == [tiny.BOS] * (in_pipeline if flag is None else flag)


def test_the_tokenizers_own_end_token_ends_an_answer(tmp_path, target):
    engine = Engine(configured(target, tmp_path / "model", eos_token="<unk>"), device="cpu")
    for token in (0, tiny.EOS):
        result = engine.generate("a", logit_bias={token: 99})
        assert (result.token_ids, result.finish_reason) == ([token], "stop")
    assert engine.generate("a", logit_bias={0: 99}, ignore_eos=True, max_new_tokens=3).token_ids == [0] * 3
