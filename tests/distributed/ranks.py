"""What each process runs under torchrun: `python -m tests.distributed.ranks CHECK FOLDER`."""

import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from specfast import (
    CapacityError,
    ModelError,
    PromptError,
    SettingError,
    SpecfastError,
    Tree,
)
from specfast.backends.state import write
from specfast.distributed import launch, watchdog
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.tree import committed_rows, root_row, tree_rows
from specfast.utils import machine
from tests import tiny
from tests.engine.test_hybrid import assert_trees_are_exact

COUNT = int(os.environ["WORLD_SIZE"])
IDS = random.Random(0).choices(range(267), k=120)


def open_engine(model, **options):
    return tiny.core(model, **{"tensor_parallel": COUNT, "device": "cpu", "draft": None, **options})


def same_everywhere(value):
    dist.all_gather_object(values := [None] * COUNT, value)
    assert values == [value] * COUNT


def same_bits_by_every_route(engine):
    def logits(block_table, rows, drafts=()):
        target = engine.target
        write(target.decoder.batch.drafts[0], [0, *drafts])
        target.runner.run([SequenceInput.of(block_table, IDS, rows)])
        return target.decoder.logits[: len(rows)].clone()

    def compare():
        block_table = BlockTable()
        alone = torch.cat([logits(block_table, committed_rows(IDS, i, i + 1)) for i in range(24)])
        for start, stop in [(0, 24), (15, 17), (3, 22)]:
            chain = IDS[start + 1 : stop]
            rows = tree_rows(root_row(IDS[start], start, 0), range(len(chain)))
            assert torch.equal(logits(BlockTable(), rows, chain), alone[start:stop])
        assert torch.equal(logits(BlockTable(), committed_rows(IDS, 0, 64))[:24], alone)

    engine.executor.call(compare)


def speculation_is_exact(engine, modes, length=20):
    settings = {"temperature": 0.8, "logprobs": 1, "max_new_tokens": length, "ignore_eos": True}
    plain = engine.generate(IDS[:9], speculate=0, **settings)  # rank 0 draws the seed
    same_everywhere(plain)
    for mode in modes:
        *_, last = engine.stream(IDS[:9], speculate=mode, seed=plain.seed, **settings)
        assert (last.result.token_ids, last.result.logprobs) == (plain.token_ids, plain.logprobs)
        assert mode == "auto" or last.result.stats.drafted
        same_everywhere(last)


def models(folder):
    for model in sorted(folder.glob("target-*")):
        with open_engine(model, dtype="float32") as engine:
            alone = open_engine(model, dtype="float32", tensor_parallel=1)
            assert_close(engine.score(IDS), alone.score(IDS), rtol=0, atol=2e-4)
    model = folder / "target-llama"
    with open_engine(folder / "target-qwen3.5-moe", draft=model, quantize="int4") as engine:
        assert_trees_are_exact(engine)
    for options in ({}, {"quantize": "int4"}):
        with open_engine(model, draft=model, prefix_cache=False, **options) as engine:
            same_bits_by_every_route(engine)
            speculation_is_exact(engine, [3, Tree(9), "auto"])
    with open_engine(model, draft=folder / "block") as engine:
        speculation_is_exact(engine, ["block"])
        if worker := engine.executor._worker:  # It captures whenever rank 0 does, for either of its runners.
            assert set(worker.graphs) == {0, 1}
    with open_engine(model, backend="reference", dtype="float32") as engine:
        assert_close(
            engine.score(IDS[:9]), open_engine(model, dtype="float32").score(IDS[:9]), rtol=0, atol=2e-4
        )
    launching_ahead(model)
    a_batch_equals_each_alone(folder / "target-qwen3.5")
    mistakes(model)


def launching_ahead(model):
    """Rank 0 feeds the tokens into its batch before it sends that to the others."""
    prompts, settings = (
        [IDS[:9], IDS[9:]],
        {"temperature": 0.8, "seed": 1, "max_new_tokens": 9, "logprobs": 1},
    )
    with open_engine(model) as engine, pytest.MonkeyPatch.context() as patch:
        expected = [*map(tiny.outcome, engine.generate(prompts, **settings))]
        patch.setattr("specfast.backends.queue.Queue.asynchronous", True)
        assert [*map(tiny.outcome, engine.generate(prompts, **settings))] == expected


def a_batch_equals_each_alone(model):
    """The other ranks get only the tables of the slots in use, whose number rises and falls."""
    prompts = [IDS[index : 6 * index + 1] for index in range(6)]
    settings = {"max_new_tokens": 9, "logprobs": 0, "ignore_eos": True}
    with open_engine(model, prefix_cache=False, cache_tokens=2000) as engine:
        together = [*map(tiny.outcome, engine.generate(prompts, **settings))]
        assert together == [tiny.outcome(engine.generate(prompt, **settings)) for prompt in prompts]


def mistakes(model):
    """Each mistake reaches every rank, and leaves the engine usable."""
    with pytest.raises(SettingError, match="ranks differ"):
        open_engine(model, quantize="int8" if launch.rank() else None)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CapacityError):
        if launch.rank() == COUNT - 1:
            patch.setattr(machine, "free_memory", lambda _: 0)
        open_engine(model)
    with pytest.raises(ModelError, match="neither a folder"):
        open_engine(model / "missing" if launch.rank() else model)
    engine = open_engine(model)
    engine.warmup()
    for call in (engine.generate, engine.stream, engine.score):
        with pytest.raises(PromptError, match="empty"):
            call([])
    next(engine.stream([5]))  # and abandoned
    with ThreadPoolExecutor() as threads, pytest.raises(SettingError, match="thread"):
        threads.submit(engine.score, [5, 6]).result()
    same_everywhere(engine.generate([[5 + launch.rank()], [6]], max_new_tokens=3))
    engine.close()
    with pytest.raises(SpecfastError, match="closed"):
        engine.generate([5])


def triton(folder):
    from specfast.backends.triton.cuda_graphs import CudaGraphs
    from tests.kernels.capture import strict_graphs
    from tests.kernels.interpreter import interpreting

    model = folder / "target-llama"
    with interpreting(), strict_graphs():
        engine = open_engine(model, draft=model, backend="triton", dtype="float32", max_context=32)
        expected = open_engine(model, dtype="float32").score(IDS[:9])
        assert_close(engine.score(IDS[:9]), expected, rtol=0, atol=2e-4)
        with pytest.MonkeyPatch.context() as patch:
            from specfast.backends.triton.backend import TritonBackend

            patch.setattr(
                "specfast.backends.select._triton",
                lambda device, dtype, _: TritonBackend(device, dtype, CudaGraphs(device)),
            )
            graphed = open_engine(model, draft=model, backend="triton", dtype="float32", max_context=32)
        assert graphed.score(IDS[:9]) == graphed.score(IDS[:9]) == engine.score(IDS[:9])
        speculation_is_exact(graphed, [2], length=5)


def gpu(folder):
    model = folder / "target-llama"
    with open_engine(model, draft=model, device="cuda", dtype="float32") as engine:
        assert_close(engine.score(IDS), open_engine(model, dtype="float32").score(IDS), rtol=0, atol=2e-4)
        speculation_is_exact(engine, [3, Tree(9), "auto"])


def loss(folder, victim, name):
    watchdog._TIMEOUT = 4
    for index, _ in enumerate(open_engine(folder / "target-llama").stream([5], ignore_eos=True)):
        if index == 3 and launch.rank() == int(victim):
            os.kill(os.getpid(), getattr(signal, name))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
