"""Every blocking alltoall that mpi4py offers, checked against what numpy computes locally."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
check = np.testing.assert_array_equal

# Everyone knows the whole array, and starts with a slab of its rows.
whole = np.random.default_rng(1).random((size, 30, size, 40, 9))
rows, columns = whole[rank], whole[:, :, rank]

blocks = np.ascontiguousarray(rows.swapaxes(0, 1))
received = np.frombuffer(MPI.Alloc_mem(blocks.nbytes)).reshape(blocks.shape)
comm.Alltoall(blocks, received)
check(received, columns)
MPI.Free_mem(received)

comm.Alltoall(MPI.IN_PLACE, blocks)
check(blocks, columns)

# Rank r sends r + p copies of its number to rank p.
counts = [rank + peer for peer in range(size)]
ragged = np.empty(sum(counts), dtype=int)
comm.Alltoallv([np.full_like(ragged, rank), counts], [ragged, counts])
check(ragged, np.repeat(range(size), counts))


def slices(array, axis):
    """One subarray type for each index along the axis, as parallel FFT libraries make them."""
    shape = [1 if d == axis else n for d, n in enumerate(array.shape)]
    starts = np.outer(range(size), np.eye(array.ndim, dtype=int)[axis])
    types = [MPI.DOUBLE.Create_subarray(array.shape, shape, s).Commit() for s in starts]
    return [array, ([1] * size, [0] * size), types]


transposed = np.empty(columns.shape)
comm.Alltoallw(slices(rows, 1), slices(transposed, 0))
check(transposed, columns)

objects = comm.alltoall([{"from": rank, "text": "x" * 5000 * peer} for peer in range(size)])
assert objects == [{"from": peer, "text": "x" * 5000 * rank} for peer in range(size)]
