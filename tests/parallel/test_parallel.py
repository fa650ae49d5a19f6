"""Tensor parallelism, with real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from specfast import CapacityError, Engine, SettingError, machine
from specfast.backends.reference import ReferenceBackend
from specfast.models.families import read_config
from specfast.models.files import ModelFiles
from specfast.models.opened import Opened
from specfast.models.packing import matrices
from specfast.models.shard import Shard, rank_counts
from specfast.parallel import launch
from tests import tiny
from tests.drafters import eager_dflash
from tests.models.test_four_bit import quantised

ROOT = Path(__file__).parents[2]
# Ranks cut through the groups of heads.
HEADS = {"hidden_size": 72, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 6}


def torchrun(count, *arguments, **more):
    launcher = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, *launcher, "--nproc-per-node", str(count), "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, **more)
    assert done.returncode == 0, done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    llama = tiny.save_model(
        folder / "target-llama", tokenizer=None, **HEADS, attention_bias=True, mlp_bias=True
    )
    eager_dflash.save(folder / "block", llama)
    for name, options in tiny.FAMILIES.items():
        heads = {"num_attention_heads": 4, "hidden_size": 72} if name[:3] in ("gpt", "opt") else HEADS
        tiny.save_model(folder / f"target-{name}", tokenizer=None, **options, **heads)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_every_family_and_the_same_bits_by_every_route(folder, tmp_path, count):
    if not (folder / "target-4-bit").exists():
        shape = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 4, "head_dim": 32}
        quantised(tmp_path, shape)[0].rename(folder / "target-4-bit")
    torchrun(count, "tests.parallel.ranks", "models", folder)


@pytest.mark.thorough
def test_triton_with_graphs_that_the_exchanges_split(folder):
    if torch.cuda.is_available():
        pytest.skip("with a GPU the kernels are compiled; `pytest -m gpu` tests them")
    torchrun(2, "tests.parallel.ranks", "triton", folder)


@pytest.mark.gpu
def test_two_gpus(folder):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    torchrun(2, "tests.parallel.ranks", "gpu", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "name", "message"),
    [(0, "SIGKILL", "another rank has ended"), (1, "SIGSTOP", "rank 1 has stopped answering")],
)
def test_the_others_end_when_a_rank_is_lost(folder, victim, name, message):
    """Without torchrun, which would end them itself."""
    env = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "tests.parallel.ranks", "loss", folder, str(victim), name]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env={**env, "RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        survivor = ranks[1 - victim]
        assert message in survivor.communicate(timeout=120)[1] and survivor.returncode == 1
    finally:
        for rank in ranks:
            rank.kill(), rank.communicate()


@pytest.mark.slow
def test_only_rank_0_reads_and_prints(target, engine):
    flags = "--tensor-parallel", 2, "--json", "--raw", "--max-new-tokens", 5, "--device", "cpu"
    done = torchrun(2, "specfast", "generate", target, "-", *flags, input="hello")
    assert json.loads(done.stdout)["prompt_token_ids"] == engine.tokenizer.encode("hello")
    assert done.stderr.count("tokens/s") == done.stderr.count("drafting by lookup") == 1


def test_refusals_give_the_remedy(target, monkeypatch):
    with pytest.raises(SettingError, match=r"does not divide the 6 attention heads.*one of 1, 2, 3, 6"):
        Engine(target, tensor_parallel=4, device="cpu")
    with pytest.raises(SettingError, match=r"torchrun --nproc-per-node 2 -m specfast .* --tensor-parallel 2"):
        Engine(target, tensor_parallel=2, device="cpu")
    monkeypatch.setattr(machine, "free_memory", lambda _: (400 << 20) + 600_000)
    with pytest.raises(CapacityError, match=r"machines: `torchrun .* --tensor-parallel \d`"):
        Engine(target, device="cpu")
    assert "--nproc-per-node 8 --nnodes 2 " in launch.command("model", 16, 8)


def test_shards_cover_the_model_once(target):
    whole = read_config(ModelFiles(target))
    for heads, kv_heads, width in [(12, 6, 139), (32, 8, 11008), (28, 4, 18944), (9, 3, 1536), (8, 1, 9)]:
        config = replace(whole, heads=heads, kv_heads=kv_heads, intermediate=width)
        for count in rank_counts(config):
            shards = [Shard(config, rank, count) for rank in range(count)]
            assert [c for shard in shards for c in shard.channels] == list(range(width))
            met = [kv for s in shards for kv in s.kv_heads for _ in range(len(s.heads) // len(s.kv_heads))]
            assert met == [head // (heads // kv_heads) for head in range(heads)]
            assert all(shard.channels for shard in shards)


def test_a_rank_reads_only_its_slices(folder):
    files, backend, read = (
        ModelFiles(folder / "target-gpt2"),
        ReferenceBackend(torch.device("cpu"), torch.float32),
        [],
    )
    model = Opened.estimate("", Shard(read_config(files), 1, 2)).found_in(files, None)

    def counted(tensor):
        return replace(tensor, read=lambda index: (read.append(values := tensor.read(index)), values)[1])

    layers = {n: counted(t) for n, t in model.tensors.items() if n.startswith("h.") and len(t.shape) == 2}
    for matrix in matrices(replace(model, tensors={**model.tensors, **layers}).weights(267)):
        matrix.pack(backend)
    share = sum(values.numel() for values in read) / sum(t.shape[0] * t.shape[1] for t in layers.values())
    assert share == pytest.approx(0.5, abs=0.05)
