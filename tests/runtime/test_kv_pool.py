"""The pool's pages and its prefix cache."""

import pytest
import torch

from specfast.backends.reference.backend import ReferenceBackend
from specfast.checkpoint.files import ModelFiles
from specfast.models.families import read_config
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool

TOKENS = list(range(40))


@pytest.fixture
def pool(target):
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    return KVPool(read_config(ModelFiles(target)), backend, 6, 64, 2, prefix_cache=True)


def compute(pool, tokens, **kind):
    table = BlockTable(**kind)
    pool.reserve(table, len(tokens))
    table.num_computed = len(tokens)
    pool.cache_blocks(table, tokens)
    return table


def matched(pool, tokens, **kind):
    pool.match_prefix(table := BlockTable(**kind), tokens, len(tokens) - 1)
    count = table.num_computed
    pool.release(table)
    return count


def test_a_page_is_shared_only_behind_the_same_tokens_and_salt(pool):
    compute(pool, TOKENS)
    assert matched(pool, TOKENS) == 32
    assert matched(pool, TOKENS[:32]) == 16  # The last token is always computed, for its logits.
    assert matched(pool, [*TOKENS[:31], 99, 99]) == 16
    assert matched(pool, [99, *TOKENS[1:]]) == matched(pool, TOKENS, salt=b"other") == 0


def test_with_lookahead_a_pages_hash_covers_the_next_token(pool):
    assert len(compute(pool, TOKENS[:32], lookahead=1).hashes) == 1  # The second page's is not yet known.
    compute(pool, TOKENS, lookahead=1)
    assert matched(pool, TOKENS, lookahead=1) == 32
    assert matched(pool, [*TOKENS[:32], 99, 99], lookahead=1) == 16


def test_a_shared_page_is_held_until_its_last_table_is_released(pool):
    first = compute(pool, TOKENS)
    pool.match_prefix(second := BlockTable(), TOKENS, 39)
    pool.release(first)
    assert pool.held().nonzero()[0].tolist() == second.pages == [0, 1]
    pool.reserve(third := BlockTable(), 64, req_index=1)
    assert third.pages == pool.cache.block_tables[1, :4].tolist() == [2, 3, 4, 5]
