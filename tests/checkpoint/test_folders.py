"""Folders as people have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfast import Engine, ModelError, PromptError
from specfast.checkpoint.folder import Folder
from specfast.checkpoint.shards import read_tensors
from tests import tiny

sentencepiece = pytest.importorskip("sentencepiece")

CHAT = [{"role": "user", "content": "héllo"}]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def answer(folder, prompt=CHAT):
    result = Engine(folder, draft=None, device="cpu").generate(prompt, max_new_tokens=6, logprobs=0)
    return result.prompt_token_ids, tiny.outcome(result)


@pytest.fixture
def copy(tmp_path, target):
    return tiny.variant(target, tmp_path / "model")


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_pickled_weights(tmp_path, target, options):
    assert answer(tiny.pickled(target, tmp_path / "model", **options)) == answer(target)


def test_a_pickled_tied_head_is_held_once(tmp_path):
    model = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    tensors, folder = load_file(model / "model.safetensors"), tiny.pickled(model, tmp_path / "pickled")
    torch.save(
        {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "pytorch_model.bin"
    )
    weights = tiny.core(folder, device="cpu").target.decoder.weights
    assert weights.head is weights.embedding


def test_safetensors_come_first(copy, target):
    (copy / "pytorch_model.bin").write_text("not read")
    assert answer(copy) == answer(target)


def test_a_pickle_runs_no_code_and_damage_is_named(tmp_path, target):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = tiny.pickled(target, tmp_path / "model") / "pytorch_model.bin"
    whole = path.read_bytes()
    for spoil in (
        lambda: torch.save({"weight": Payload()}, path),
        lambda: torch.save([torch.ones(1)], path),
        lambda: path.write_bytes(whole[:-99]),
        lambda: path.write_bytes(b""),
    ):
        spoil()
        with pytest.raises(ModelError, match=r"pytorch_model\.bin is truncated or damaged, or holds more"):
            Engine(path.parent)
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_of_links_under_a_home_with_accents(tmp_path, target, monkeypatch):
    snapshot, blobs = tmp_path / "Zoë's modèles [1]", tmp_path / "blobs"
    snapshot.mkdir(), blobs.mkdir()
    for index, path in enumerate(target.iterdir()):
        shutil.copy(path, blobs / str(index))
        (snapshot / path.name).symlink_to(f"../blobs/{index}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert answer(f"~/{snapshot.name}") == answer(target)
    for name in ("model.safetensors", "chat_template.jinja", "tokenizer.json", "generation_config.json"):
        (snapshot / name).resolve().unlink()
        with pytest.raises(ModelError, match=f"{name} is a link to a file that is gone"):
            Engine(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks(copy, target, encoding):
    for path in (*copy.glob("*.json"), *copy.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert answer(copy) == answer(target)


def test_a_chat_template_in_a_json_file(copy, target):
    (copy / "chat_template.jinja").unlink()
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert answer(copy) == answer(target)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "config.json"])
def test_an_lfs_pointer(copy, name):
    if name.endswith(".bin"):
        (copy / "model.safetensors").unlink()
    (copy / name).write_text(POINTER)
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer"):
        Engine(copy)


@pytest.mark.parametrize(("name", "cause"), [("adapter_config.json", "PEFT adapter"), ("q4.gguf", "GGUF")])
def test_other_kinds_of_folder(tmp_path, name, cause):
    (tmp_path / name).write_text("{}")
    for place in (tmp_path, tmp_path / name)[: 1 + (cause == "GGUF")]:
        with pytest.raises(ModelError, match=cause):
            Engine(place)


def test_only_a_sentencepiece_model(tmp_path):
    folder = tiny.save_model(tmp_path, tokenizer=None)
    with pytest.raises(PromptError, match="no tokenizer"):
        answer(folder, "the tide")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the tide was out", "the boats lay in the mud"] * 9),
            **{"model_writer": file, "model_type": "bpe", "vocab_size": 40, "minloglevel": 2},
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert answer(folder, "the tide")[0] == pieces.encode("the tide")
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    assert answer(folder, "the tide")[0] == [tiny.BOS, *pieces.encode("the tide")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_only_a_vocabulary_and_merges(tmp_path, encoding):
    folder = tiny.save_model(tmp_path, tokenizer=None, family="gpt2")
    (folder / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "<|endoftext|>": 2, "ab": 3}), encoding)
    with pytest.raises(ModelError, match=r"merges\.txt"):
        Engine(folder)
    (folder / "merges.txt").write_text("#version: 0.2\na b\n", encoding, newline="\r\n")
    assert answer(folder, "bab")[0] == [1, 3]


def test_a_header_is_parsed_once_however_often_its_file_is_mapped(tmp_path, monkeypatch):
    tensors = {"odd": torch.arange(3).bool(), "matrix": torch.arange(12.0).view(4, 3), "none": torch.ones(0)}
    (tmp_path / "config.json").write_text("{}")
    save_file(tensors, path := tmp_path / "model.safetensors")
    stored = read_tensors(Folder(tmp_path))
    monkeypatch.setattr("specfast.checkpoint.shards._MAPPED", -1)
    size = int.from_bytes((data := path.read_bytes())[:8], "little")
    path.write_bytes(bytes(8 + size) + data[8 + size :])
    assert all(torch.equal(stored[name][:], tensors[name]) for name in tensors)
    path.write_bytes(b"")
    with pytest.raises(ModelError, match="truncated or damaged"):
        stored["matrix"][:]
