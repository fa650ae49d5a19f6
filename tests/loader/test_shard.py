"""How a model is divided among ranks."""

from dataclasses import replace

import pytest
import torch

from specfast.backends.reference.backend import ReferenceBackend
from specfast.checkpoint.files import ModelFiles
from specfast.loader.packing import matrices
from specfast.loader.shard import Shard, rank_counts
from specfast.loader.spec import ModelSpec
from specfast.models.families import read_config
from specfast.models.stored import Rank
from tests import tiny


def test_shards_cover_the_model_once(target):
    whole = read_config(ModelFiles(target))
    for heads, kv_heads, width in [(12, 6, 139), (32, 8, 11008), (28, 4, 18944), (9, 3, 1536), (8, 1, 9)]:
        attention = replace(whole.layers[0].mixer, heads=heads, kv_heads=kv_heads)
        counts = rank_counts(
            whole.with_layers(mixer=attention, mlp=replace(whole.layers[0].mlp, width=width))
        )
        assert counts == [count for count in range(1, heads + 1) if heads % count == 0]
        for count in counts:
            ranks = [Rank(index, count) for index in range(count)]
            assert [channel for rank in ranks for channel in rank.channels(width)] == list(range(width))
            shares = [attention.kv_heads_of(rank) for rank in ranks]
            met = [head for share in shares for head in share for _ in range(heads // count // len(share))]
            assert met == [head // (heads // kv_heads) for head in range(heads)]
            assert all(rank.channels(width) for rank in ranks)


def test_a_rank_reads_only_its_slices(tmp_path):
    files, backend, read = (
        ModelFiles(
            tiny.save_model(tmp_path, tokenizer=None, family="gpt2", num_attention_heads=4, hidden_size=72)
        ),
        ReferenceBackend(torch.device("cpu"), torch.float32),
        [],
    )
    model = ModelSpec.estimate("", Shard(read_config(files), 1, 2)).found_in(files, None)

    def counted(tensor):
        return replace(tensor, read=lambda index: (read.append(values := tensor.read(index)), values)[1])

    layers = {n: counted(t) for n, t in model.tensors.items() if n.startswith("h.") and len(t.shape) == 2}
    for matrix in matrices(replace(model, tensors={**model.tensors, **layers}).weights(267)):
        matrix.pack(backend)
    share = sum(values.numel() for values in read) / sum(t.shape[0] * t.shape[1] for t in layers.values())
    assert share == pytest.approx(0.5, abs=0.05)
