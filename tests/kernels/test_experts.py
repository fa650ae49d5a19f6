"""The list of the experts' tiles. The op suite tests the results."""

import pytest
import torch

from specfast.backends.formats import BFLOAT16

pytest.importorskip("triton")
from specfast.backends.triton.backend import TritonBackend
from specfast.kernels.experts import most_tiles


@pytest.mark.parametrize("rows", [1, 2, 16, 64, 512, 2048])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (32, 4), (8, 2), (1, 1)])
def test_the_grid_has_room_for_any_routing(rows, experts, top_k):
    torch.manual_seed(0)
    for skew in (0, 1, 100):
        chosen = (torch.randn(rows, experts) + skew * torch.randn(experts)).topk(top_k).indices
        for tile_rows in (16, 64):
            tiles = -(-chosen.flatten().bincount() // tile_rows)
            assert tiles.sum() <= most_tiles(rows, top_k, experts, tile_rows)


@pytest.mark.parametrize(("rows", "tile_rows", "share"), [(1, 16, 1), (2, 16, 0.9), (2048, 64, 0.8)])
def test_most_programs_have_work_at_the_shape_of_qwen3_30b(rows, tile_rows, share):
    torch.manual_seed(0)
    tiles = -(-torch.randn(rows, 128).topk(8).indices.flatten().bincount() // tile_rows)
    assert tiles.sum() >= share * most_tiles(rows, 8, 128, tile_rows)


def test_a_routing_that_fills_the_grid(device):
    """Three experts get 17 rows each, one gets none and one a single row."""
    torch.manual_seed(0)
    backend, expert = TritonBackend(torch.device(device), torch.float32, None), torch.arange(52) % 3
    expert[-1] = 4
    up, down = torch.randint(-3, 4, (2, 5, 8, 8)).float()
    x, out = torch.randint(-3, 4, (52, 8)).float(), torch.empty(52, 8, device=device)
    weights = [backend.pack([each.flatten(0, 1)], BFLOAT16) for each in (up, down)]
    router, count = torch.eye(5)[expert].to(device), torch.tensor([52], device=device)
    backend.experts(x.to(device), router, 1, "chosen", *weights, out, count, "none")
    assert torch.equal(out.cpu(), (down[expert] @ up[expert] @ x[..., None])[..., 0])
    (listed,) = (each for key, each in backend.scratch.buffers.items() if key[0] == "tiles")
    assert listed[0] == most_tiles(52, 1, 5, 16) == 7
    assert listed[1:22:3].tolist() == [0, 0, 1, 1, 2, 2, 4]
