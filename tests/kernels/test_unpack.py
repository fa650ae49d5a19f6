"""Each format's weights, as the matmul unpacks them. On a GPU, that is the PTX of kernels/paired.py."""

import pytest
import torch

pytest.importorskip("triton")
from specfast.backends.triton.backend import TritonBackend
from specfast.kernels.linear import FEWEST_ROWS
from specfast.kernels.weights import BLOCK, TILE
from tests.backends.test_imported import sources
from tests.kernels.test_paired import PAIRED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PAIRED)
def test_multiplying_by_the_identity_gives_each_weight_rounded_once(device, name, dtype):
    torch.manual_seed(0)
    format = PAIRED[name]
    (source,) = sources(format, 1, TILE, BLOCK)
    backend = TritonBackend(torch.device(device), dtype, None)
    weight = backend.pack([source], format)
    identity = torch.eye(BLOCK, dtype=dtype, device=device)
    found = torch.full((BLOCK, TILE), torch.nan, device=device)
    count = torch.tensor([FEWEST_ROWS], device=device)
    for x, out in zip(identity.split(FEWEST_ROWS), found.split(FEWEST_ROWS), strict=True):
        backend.linear(x, weight, out, count)
    factors = source.factors[:, None] if format.factored else 1  # These scale the sums, in float32.
    assert torch.equal(found.T.cpu(), (source[:] / factors).to(dtype).float() * factors)
