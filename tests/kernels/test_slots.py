"""The default `max_batch`, for models of real sizes on made-up GPUs."""

import json
from types import SimpleNamespace

import pytest
import torch

from specfast import Engine
from specfast.checkpoint.files import ModelFiles
from specfast.engine import startup
from specfast.loader.loader import _GPU_HEADROOM, Loader
from specfast.loader.sizing import CacheSize, sampling_bytes
from specfast.loader.spec import ModelSpec
from specfast.models.families import read_config
from specfast.runtime.kv_pool import pages_for, pool_bytes
from specfast.settings import EngineArgs
from specfast.utils import machine

CUDA = torch.device("cuda", 0)
RTX_4090, H100, H200 = 23 << 30, 78 << 30, 139 << 30  # So much is free.
LLAMA = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    "max_position_embeddings": 131072,
}
SLIDING = LLAMA | {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 1024}
RECURRENT = LLAMA | {"model_type": "qwen3_5", "head_dim": 128, "linear_num_value_heads": 32}
RECURRENT |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture
def backend():
    return pytest.importorskip("specfast.backends.triton.ops").TritonOps(CUDA, torch.bfloat16)


@pytest.fixture
def loader_for(tmp_path, backend, monkeypatch):
    """Opens a model that has only a config, on a GPU with so many bytes free."""
    monkeypatch.setattr(ModelSpec, "found_in", lambda estimate, *_: estimate)
    backend.name = "triton"

    def loader(config, free, **arguments):
        (tmp_path / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(machine, "free_memory", lambda _: free)
        files = ModelFiles(tmp_path)
        return Loader(EngineArgs(files.name, **arguments), files, read_config(files), backend)

    return loader


@pytest.mark.parametrize(
    ("free", "arguments", "slots"),
    [
        (H100, {}, 128),
        (H200, {}, 256),
        (RTX_4090, {}, 16),
        (RTX_4090, {"quantize": "int4"}, 64),
        (18 << 30, {}, 8),
        (H100, {"cache_tokens": 400_000}, 256),
        (H100, {"cache_tokens": 4000}, 8),
        (H100, {"max_context": 300}, 256),
        (H100, {"max_batch": 3}, 3),
        (RTX_4090, {"max_batch": 200}, 200),
    ],
    ids=str,
)
def test_the_slots_follow_the_room_for_the_cache(loader_for, free, arguments, slots):
    assert loader_for(LLAMA, free, **arguments).size_cache().max_batch == slots


def test_a_block_drafter_leaves_an_h100_its_slots(loader_for):
    assert loader_for(LLAMA, H100).size_cache(2 << 30, 20 << 10).max_batch == 128


def test_a_drafters_recurrent_states_limit_the_slots(loader_for):
    assert loader_for(LLAMA, H200).size_cache(2 << 30, draft_bytes_per_slot=200 << 20).max_batch == 128


@pytest.mark.parametrize("config", [LLAMA, SLIDING, RECURRENT], ids=lambda config: config["model_type"])
@pytest.mark.parametrize("free", [RTX_4090, 40 << 30, H100])
def test_further_slots_fit_and_never_shorten_the_context(loader_for, backend, config, free):
    loader = loader_for(config, free)
    size = loader.size_cache()
    assert size.context == loader_for(config, free, max_batch=8).size_cache().context
    taken = loader.target.weight_bytes(backend) + sampling_bytes(128256, backend, size.max_batch)
    taken += pool_bytes(loader.config, backend, pages_for(size.tokens), size.max_batch, True, 2048)
    assert taken < free - _GPU_HEADROOM and (size.max_batch > 8 or free == RTX_4090)


@pytest.mark.parametrize("config", [SLIDING, RECURRENT], ids=lambda config: config["model_type"])
def test_states_and_windows_limit_the_slots(loader_for, config):
    """The pool has room for 256 requests, but a slot takes over 100 MB of the 64 GB beside the weights."""
    assert loader_for(config, H100, cache_tokens=400_000).size_cache().max_batch == 128


def test_a_cache_that_takes_all_memory_keeps_the_fewest_slots(loader_for):
    loader = loader_for(RECURRENT, H100, cache_tokens=1_880_000)
    assert loader.size_cache() == (131072, 1_880_000, 8)


def test_the_ranks_take_the_fewest_slots_that_any_has_room_for(loader_for, backend, monkeypatch):
    other = CacheSize(131072, 140_000, 32)
    group = SimpleNamespace(
        rank=0,
        count=2,
        run_on_all=lambda work: work(),
        all_gather_object=lambda own: [own, (other, own[1])],
    )
    monkeypatch.setattr("specfast.backends.select.make_backend", lambda *_: backend)
    args = EngineArgs(loader_for(LLAMA, H100).files.name, draft=None)
    loader, drafter = startup._plan_models(args, CUDA, 1, group)
    assert loader.size_cache().max_batch == 256 and drafter.cache == other


def test_a_cpu_has_eight(target):
    assert Engine(target, device="cpu").max_batch == 8
