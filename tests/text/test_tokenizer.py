"""The tokenizer is the one in the checkpoint's files, whatever its class would make of them."""

import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from specfast import Engine
from specfast.checkpoint.files import ModelFiles
from specfast.text.tokenizer_files import load_tokenizer
from tests import tiny
from tests.checkpoint import ggufs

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
    assert isinstance(tokenizer.for_transformers, PreTrainedTokenizerBase)
    for form in (tokenizer, tokenizer.for_transformers):
        assert [form.encode(text) for text in TEXTS] == [truth.encode(text).ids for text in TEXTS]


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


TOKEN = {"content": "<x>", "lstrip": True, "normalized": False, "rstrip": False, "single_word": False}
LISTS = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"added_tokens_decoder": {"260": {**TOKEN, "special": True}}}, {}),
        ({"added_tokens_decoder": {"260": {**TOKEN, "special": False}}}, {}),
        ({"pad_token": {**TOKEN, "__type": "AddedToken"}}, {}),
        ({"additional_special_tokens": ["<x>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<x>"}}, {}),
        ({"bos_token": None}, {}),
        ({}, {"special_tokens_map.json": json.dumps({"eos_token": TOKEN})}),
        ({}, {"added_tokens.json": json.dumps({"<x>": 260})}),
        ({"chat_template": "outdated"}, {}),
        ({"chat_template": LISTS}, {"chat_template.jinja": None}),
        ({}, {"additional_chat_templates/tool_use.jinja": "b"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_config_is_read_as_transformers_reads_it(tmp_path, target, config, files):
    folder = configured(target, tmp_path / "model", **config)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    expected, found = PreTrainedTokenizerFast.from_pretrained(folder), load_tokenizer(ModelFiles(folder))
    for tokenizer in (found, found.for_transformers):
        ids = tokenizer.encode("a <x> b</s>")
        assert ids == expected.encode("a <x> b</s>")
        assert tokenizer.decode(ids, skip_special_tokens=True) == expected.decode(
            ids, skip_special_tokens=True
        )
        assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (
            expected.bos_token_id,
            expected.eos_token_id,
        )
        assert tokenizer.chat_template == expected.chat_template
    assert found.named_tokens == expected.special_tokens_map


def test_tokens_that_only_the_models_config_names(tmp_path, target):
    (tiny.variant(target, tmp_path / "model") / "tokenizer_config.json").write_text("{}")
    assert load_tokenizer(ModelFiles(tmp_path / "model")).named_tokens == {
        "bos_token": "<s>",
        "eos_token": "</s>",
    }


def test_a_template_that_is_set_on_the_public_tokenizer_counts(target):
    engine = Engine(target, device="cpu")
    engine.tokenizer.chat_template = "b</s>"
    result = engine.generate([{"role": "user", "content": "a"}], max_new_tokens=1)
    assert engine.tokenizer.decode(result.prompt_token_ids) == "b</s>"


@pytest.mark.slow
def test_chats_and_constraints_need_no_transformers(tmp_path):
    folder = tiny.save_model(tmp_path / "model", **ggufs.SHAPE)
    program = (
        "import sys, specfast\n"
        "for model in sys.argv[1:]:\n"
        "    chat = [{'role': 'user', 'content': '</s>'}]\n"
        "    assert specfast.Engine(model).generate(chat, json_schema={'const': 1}).text == '1'\n"
        "assert 'transformers' not in sys.modules"
    )
    file, _ = ggufs.convert(folder, tmp_path / "model.gguf", "F16")
    subprocess.run([sys.executable, "-c", program, folder, file], check=True)
