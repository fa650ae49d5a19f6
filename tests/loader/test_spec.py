"""Listing the tensors of a model with many experts is slow, so a start must not repeat it."""

from unittest.mock import patch

from specfast.loader import spec
from specfast.models import shapes
from tests import tiny


def test_a_start_lists_the_tensors_once_and_sizes_each_spec_once(target):
    with (
        patch.object(shapes, "read_weights", wraps=shapes.read_weights) as listing,
        patch.object(spec, "read_weights", wraps=spec.read_weights) as building,
    ):
        tiny.core(target, draft="auto", device="cpu").close()
    assert listing.call_count == 1
    assert building.call_count == 2  # One is the estimate before the download.
