"""Maximum-weight bipartite matching on a sparse gain matrix."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gramsld_ray.method.arrays import Floats, Indices

Pairs = tuple[Indices, Indices]

_BATCH_ENTRIES = 512


def solve_assignment(rows: Indices, columns: Indices, gains: Floats) -> Pairs:
    """The one-to-one pairs with the largest total of the positive `gains` at (`rows`, `columns`), sorted by row."""
    if len(gains) <= _BATCH_ENTRIES:
        return _solve_dense(rows, columns, gains)
    # Connected components are independent, so each dense problem holds only a few of them.
    column_offset = rows.max() + 1
    node_count = column_offset + columns.max() + 1
    graph = coo_array((np.ones(len(rows)), (rows, columns + column_offset)), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1][rows]
    batches = (np.cumsum(np.bincount(components)) // _BATCH_ENTRIES)[components]
    order = np.argsort(batches, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(batches[order])) + 1)
    solutions = [_solve_dense(rows[entries], columns[entries], gains[entries]) for entries in groups]
    paired_rows, paired_columns = map(np.concatenate, zip(*solutions, strict=True))
    by_row = np.argsort(paired_rows)
    return paired_rows[by_row], paired_columns[by_row]


def _solve_dense(rows: Indices, columns: Indices, gains: Floats) -> Pairs:
    unique_rows, row_indices = np.unique(rows, return_inverse=True)
    unique_columns, column_indices = np.unique(columns, return_inverse=True)
    matrix = np.zeros((len(unique_rows), len(unique_columns)))
    matrix[row_indices, column_indices] = gains
    row_indices, column_indices = linear_sum_assignment(matrix, maximize=True)
    has_gain = matrix[row_indices, column_indices] > 0
    return unique_rows[row_indices[has_gain]], unique_columns[column_indices[has_gain]]
