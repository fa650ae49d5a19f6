"""What lets programs, and threads, share a sum without changing its order."""

import triton
import triton.language as tl


@triton.jit
def is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Counts this program as done, and returns whether all `programs` are. None waits for another.

    The last may then load what the others have stored, past its own cache (".cg"). It resets the counter.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    if last:
        tl.store(counter, 0)
    return last


@triton.constexpr_function
def _halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def pairwise_sum(terms: tl.tensor) -> tl.tensor:
    """Sums [rows, columns] to [rows, 1], as a tree of neighbours.

    The order of `tl.sum` follows the layout that the compiler picks, which differs between kernels.
    """
    for _ in tl.static_range(_halvings(terms.shape[1])):
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // 2, 2]), 2)
    return terms
