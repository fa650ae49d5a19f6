"""Packed weights on disk give the same bits, and are never trusted when stale or damaged."""

import json
import os
import shutil
from unittest.mock import patch

import pytest

from specfast import Engine, SettingError
from tests import tiny
from tests.checkpoint import exports
from tests.checkpoint.ggufs import SHAPE, convert

pytest.importorskip("xxhash")
CpuBackend = pytest.importorskip("specfast.backends.cpu.backend", exc_type=ImportError).CpuBackend

FORMATS = [{}, {"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "float16"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("SPECFAST_CACHE_GB")
    monkeypatch.setattr("specfast.loader.weight_cache._SMALLEST_BYTES", 0)
    return tmp_path / "cache" / "specfast"


def start(model, **args):
    """Returns a model's log-probabilities, and whether it had to be packed."""
    with patch.object(CpuBackend, "pack", autospec=True, side_effect=CpuBackend.pack) as pack:
        engine = Engine(model, draft=None, backend="cpu", **args)
    with engine:
        return engine.generate([5, 6, 7], max_new_tokens=4, logprobs=3).logprobs, pack.called


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """Its qkv matrices are in two formats."""
    source = tiny.save_model(tmp_path_factory.mktemp("gguf") / "model", **SHAPE)
    return convert(source, source.parent / "mixed.gguf", "Q4_K", {"v_proj": "Q6_K"})[0]


@pytest.mark.parametrize("args", FORMATS, ids=str)
@pytest.mark.parametrize("kind", ["target", "gguf"])
def test_a_second_start_packs_nothing_and_has_the_same_bits(folder, request, kind, args):
    model = request.getfixturevalue(kind)
    start(model, dtype="float32")  # Another setting has a file of its own.
    scores, packed = start(model, **args)
    assert packed
    assert start(model, **args) == (scores, False)
    assert folder.stat().st_mode & 0o077 == 0


def test_nvfp4_keeps_its_factors(folder, tmp_path):
    source = tiny.save_model(tmp_path / "source", **exports.SHAPE)
    model, _ = exports.export(source, tmp_path, *exports.nvfp4())
    scores, packed = start(model)
    assert packed and start(model) == (scores, False)


def test_a_file_in_huge_pages_is_not_copied(folder, target):
    scores, _ = start(target)
    with (
        patch("specfast.loader.weight_cache._huge_file_bytes", side_effect=[0, 1 << 30]),
        patch.object(CpuBackend, "copy_to_huge_pages", side_effect=AssertionError),
    ):
        assert start(target) == (scores, False)


def test_weights_that_were_replaced_in_place_are_packed_anew(folder, target, draft, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")
    weights = model / "model.safetensors"
    start(model)
    before = weights.stat()
    weights.write_bytes((draft / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(model) == start(draft)
    assert len(list(folder.iterdir())) == 2


def test_weights_that_change_while_they_load_are_not_kept(folder, target, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")

    def change_the_weights(files):
        while (model / "model.safetensors").stat().st_ctime <= files.opened_at:
            (model / "model.safetensors").touch()

    with patch("specfast.loader.loader.load_tokenizer", change_the_weights):
        start(model)
    assert not folder.exists()


def test_other_code_or_another_config_does_not_use_the_file(folder, target, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")
    start(model, quantize="int4")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert start(model, quantize="int4")[1]
    with patch("specfast.loader.weight_cache._CODE", "a later release"):
        assert start(model, quantize="int4")[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:4096] + data[4160:4224] + data[4096:4160] + data[4224:],
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'),
    ],
)
def test_a_damaged_file_is_replaced(folder, target, damage):
    scores, _ = start(target)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert start(target) == (scores, True)
    assert start(target) == (scores, False)


def test_the_limit_evicts_the_file_that_was_used_longest_ago(folder, target, tmp_path, monkeypatch):
    first, second, third = (shutil.copytree(target, tmp_path / name) for name in "abc")
    start(first)
    (path,) = folder.iterdir()
    monkeypatch.setenv("SPECFAST_CACHE_GB", str(2.5 * path.stat().st_size / 1e9))
    (folder / "notes.txt").write_text("mine")
    packed = [start(model)[1] for model in (second, first, third, first, second)]
    assert packed == [True, False, True, False, True]
    assert sorted(path.suffix for path in folder.iterdir()) == [".txt", ".weights", ".weights"]


def test_the_cache_can_be_turned_off(folder, target, monkeypatch):
    monkeypatch.setenv("SPECFAST_CACHE_GB", "0")
    start(target)
    assert not folder.exists()
    monkeypatch.setenv("SPECFAST_CACHE_GB", "off")
    with pytest.raises(SettingError, match=r"SPECFAST_CACHE_GB must be a number.* 0 for no cache"):
        tiny.core(target, backend="cpu")


def test_a_full_disk_costs_only_a_warning(folder, target, caplog):
    with patch("os.replace", side_effect=OSError(28, "No space left on device")):
        scores, _ = start(target)
    assert "No space left on device" in caplog.text
    assert not list(folder.iterdir())
    assert start(target) == (scores, True)
