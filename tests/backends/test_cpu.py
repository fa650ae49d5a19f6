"""What only the native back end has: recorded passes, its threads, and checks in place of crashes."""

import time

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from specfast import SettingError
from specfast.backends.base import Norm
from specfast.backends.formats import FLOAT32, INT8
from specfast.backends.state import Row
from tests import tiny
from tests.backends.helpers import count, make_batch, poisoned


def test_a_capture_runs_nothing_and_a_replay_reads_the_tensors(cpu):
    w, x, out, rows = torch.randn(20, 30), torch.randn(5, 30), poisoned(5, 20), count(1)
    weight = cpu.pack([w], FLOAT32)
    replay = cpu.capture(lambda: cpu.linear(x, weight, out, rows))
    assert out.isnan().all()
    weight = None  # the recording keeps it alive
    rows.fill_(4), x.normal_()
    replay()
    assert_close(out[:4], x[:4] @ w.T)


def test_the_environment_forces_an_instruction_set(target, monkeypatch):
    monkeypatch.setenv("SPECFAST_ISA", "portable")
    assert tiny.core(target, device="cpu").target.decoder.backend.isa == "portable"
    monkeypatch.setenv("SPECFAST_ISA", "mmx")
    with pytest.raises(SettingError, match=r"SPECFAST_ISA is 'mmx'.* only .*portable"):
        tiny.core(target, device="cpu")


def test_more_threads_than_cores_that_fall_asleep_and_wake(cpu):
    one, many = (type(cpu)(True, threads) for threads in (1, 9))
    weight, x, expected = one.pack([torch.randn(999, 64)], INT8), torch.randn(3, 64), poisoned(3, 999)
    one.linear(x, weight, expected, count(3))
    for turn in range(300):
        time.sleep(0.004 * (turn % 10 == 0))
        out = poisoned(3, 999)
        many.linear(x, weight, out, count(3))
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("x", "rows", "cause"),
    [
        (torch.zeros(2, 31), 1, "shape"),
        (torch.zeros(2, 30).double(), 1, "dtype"),
        (torch.zeros(30, 2).T, 1, "contiguous"),
        (torch.zeros(2, 30), 3, "row count"),
        (torch.zeros(2, 30), -1, "row count"),
    ],
)
def test_wrong_buffers_are_refused(cpu, x, rows, cause):
    with pytest.raises(ValueError, match=cause):
        cpu.linear(x, cpu.pack([torch.zeros(20, 30)], INT8), torch.zeros(2, 20), count(rows))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (Row(0, 2, 0, 0), "req_index"),
        (Row(0, 0, 16, 16), "lacks a page"),
        (Row(0, 0, 32, 32), "beyond the block table"),
        (Row(0, 0, 9, 9), "RoPE table"),
        (Row(0, 0, 0, 0, node=3), "not in its tree"),
    ],
)
def test_wrong_rows_are_refused(cpu, row, cause):
    cache = cpu.new_cache(1, 1, 4, 2, torch.tensor([[0, -1]], dtype=torch.int32))
    with pytest.raises(ValueError, match=cause):
        cpu.rope_store(torch.zeros(1, 12), torch.zeros(8, 4), cache, 0, make_batch([row]))


def test_options_that_do_not_fit_are_refused(cpu):
    cache, batch = (
        cpu.new_cache(1, 1, 4, 1, torch.tensor([[0]], dtype=torch.int32)),
        make_batch([Row(0, 0, 5, 5)]),
    )
    qkv, out = torch.zeros(1, 16), torch.zeros(1, 8)
    with pytest.raises(ValueError, match="queries' scales"):
        cpu.rope_store(qkv, None, cache, 0, batch, query_scales=torch.ones(5))
    with pytest.raises(ValueError, match="gains"):
        cpu.rope_store(qkv, None, cache, 0, batch, Norm(torch.ones(4), 1e-6))
    with pytest.raises(ValueError, match="shape"):
        cpu.attend(qkv, cache, 0, batch, out, sinks=torch.zeros(1))
    with pytest.raises(ValueError, match="beyond the columns"):
        cpu.multiply(out, qkv, 9, count(1))
    with pytest.raises(ValueError, match="beyond the columns"):
        cpu.norm_columns(qkv, 1, Norm(torch.ones(4, 4), 1e-6), count(1))
    with pytest.raises(ValueError, match="gated"):
        cpu.linear(qkv, cpu.pack([torch.zeros(8, 16)], FLOAT32), out, count(1), "clamped_swiglu")
    with pytest.raises(ValueError, match="row count"):
        cpu.as_roots(make_batch([Row(0, 0, 0, 0)] * 2), batch)


def test_an_embedding_of_over_2_gigabytes(cpu):
    """This is the shape of Gemma 4's per-layer table. Only its last rows take memory."""
    from specfast.backends.cpu.backend import allocate

    rows, columns = 262_144, 10_752
    tail = cpu.pack([torch.randn(16, columns)], INT8)
    blocks = allocate(cpu.weight_bytes(rows, columns, INT8), huge_pages=False)
    blocks[-len(tail.values) :] = tail.values
    table = cpu.adopt([torch.empty(rows, columns, device="meta")], INT8, None, blocks)
    found, expected = poisoned(2, 1, columns)
    cpu.embed(table, make_batch([Row(rows - 3, 0, 0, 0)]), found)
    cpu.embed(tail, make_batch([Row(13, 0, 0, 0)]), expected)
    assert torch.equal(found, expected)
    assert found.std() > 0.9


def test_the_bandwidth_probe_reads_every_word(cpu):
    data = torch.randint(256, (37 << 16,), dtype=torch.uint8)
    assert cpu.native.read(data, 512) == np.bitwise_xor.reduce(data.numpy().view(np.uint32))
