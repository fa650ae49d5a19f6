"""Tensor parallelism, with real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specfast import CapacityError, Engine, SettingError
from specfast.distributed import launch
from specfast.utils import machine
from tests import tiny
from tests.checkpoint import exports
from tests.checkpoint.test_bitsandbytes import quantised
from tests.drafters import eager_dflash

ROOT = Path(__file__).parents[2]
# Ranks cut through the groups of heads.
HEADS = {"hidden_size": 72, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 6}


def torchrun(count, *arguments, **more):
    launcher = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, *launcher, "--nproc-per-node", str(count), "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, **more)
    assert done.returncode == 0, done.stderr
    tiny.assert_no_retry(done.stderr)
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
    for name, options in (tiny.FAMILIES | tiny.RECURRENT | tiny.MULTIMODAL).items():
        heads = {"num_attention_heads": 4, "hidden_size": 72} if name[:3] in ("gpt", "opt") else HEADS
        tiny.save_model(folder / f"target-{name}", tokenizer=None, **(options | heads))
    # The ranks' shares of its experts start within a group of codes.
    exports.gpt_oss_in_mxfp4(folder / "mxfp4")[0].rename(folder / "target-gpt-oss-mxfp4")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_every_family_and_the_same_bits_by_every_route(folder, tmp_path, count):
    if not (folder / "target-4-bit").exists():
        shape = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 4, "head_dim": 32}
        quantised(tmp_path, shape)[0].rename(folder / "target-4-bit")
    torchrun(count, "tests.distributed.ranks", "models", folder)


@pytest.mark.slow
def test_triton_with_graphs_that_hold_the_exchanges(folder):
    if torch.cuda.is_available():
        pytest.skip("with a GPU the kernels are compiled; `pytest -m gpu` tests them")
    torchrun(2, "tests.distributed.ranks", "triton", folder)


@pytest.mark.gpu
def test_two_gpus(folder):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    torchrun(2, "tests.distributed.ranks", "gpu", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "name", "message"),
    [(0, "SIGKILL", "another rank has ended"), (1, "SIGSTOP", "rank 1 has stopped answering")],
)
def test_the_others_end_when_a_rank_is_lost(folder, victim, name, message):
    """The ranks are started without torchrun, which would end them itself."""
    env = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "tests.distributed.ranks", "loss", folder, str(victim), name]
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
