"""Finding rows that nearly repeat each other, such as one patient's visits.

Split at random, they would let a model score on validation by remembering training rows. Repeats
count only where chance does not explain them, and where they share their target.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from oodbench.builtin.datasets.table.columns import Column
from oodbench.builtin.datasets.table.inputs import has_identifiers_name
from oodbench.builtin.datasets.table.labels import read_entities
from oodbench.builtin.datasets.table.sheets import Sheets

_DIMENSIONS = 16
_QUERIES = 300
_MARKS = 128  # values of a column, between which ranks are interpolated
_NEIGHBOURS = 32
_ROWS_AT_ONCE = 8192
_GAP = 3  # how many times as far as its copies a row's other neighbours are
_FEWEST_ROWS = 50


@dataclass(frozen=True, eq=False)
class Copies:
    family: NDArray
    """[rows]: a number that near-copies share."""
    column: str | None = None
    """The unused column that tells the families, if there is one."""


def find_named_copies(sheets: Sheets, unused: Sequence[str], targets: NDArray) -> Copies | None:
    """Look for an unused column that is called like an identifier, and whose values repeat."""
    for name in filter(has_identifiers_name, unused):
        if _share_targets(family := read_entities(sheets, name), targets):
            return Copies(family, name)
    return None


def find_equal_copies(cells: pd.Series, targets: NDArray) -> Copies | None:
    """Look for texts or paths that repeat, but for case, spacing and punctuation."""
    family = pd.factorize(cells.str.lower().str.replace(r"[\s.,!?'\"]+", "", regex=True))[0]
    return Copies(family) if _share_targets(family, targets) else None


def find_near_copies(
    sheets: Sheets,
    unused: Sequence[str],
    matrix: NDArray,
    columns: Sequence[Column],
    targets: NDArray,
) -> Copies | None:
    """Look for rows whose nearest neighbours share an unused column, or stand apart with them."""
    if len(targets) < _FEWEST_ROWS:
        return None
    rng = np.random.default_rng(0)
    points, queries = _to_points(matrix, columns), rng.permutation(len(targets))[:_QUERIES]
    distances, neighbours = _nearest(points, queries)
    for name in unused:
        cells = sheets.text(name).array
        alike = (cells[neighbours[:, 0]] == cells[queries]).mean() > 0.5
        if alike and _share_targets(family := read_entities(sheets, name), targets):
            return Copies(family, name)
    last, gapped = _gaps(distances)
    near = _unlike(targets, queries[gapped], neighbours[gapped, 0]).sum()
    beyond = _unlike(targets, queries[gapped], neighbours[gapped, last[gapped] + 1]).sum()
    if not _clearly_less(near, beyond, 0.5):
        return None
    shuffled = _to_points(rng.permuted(matrix, axis=0), columns)
    if gapped.mean() < _gaps(_nearest(shuffled, queries)[0])[1].mean() + 0.05:
        return None
    family = _link(points, 1.5 * np.quantile(distances[gapped, last[gapped]], 0.9) + 1e-4)
    return Copies(family) if _share_targets(family, targets) else None


def _share_targets(family: NDArray, targets: NDArray) -> bool:
    """Tell whether families are many and small, and a row's target tells much of its family's."""
    sizes = np.bincount(family)
    if (sizes > 0).sum() < 20 or sizes.max() > len(family) / 10:
        return False
    order = np.lexsort((np.random.default_rng(0).random(len(family)), family))
    same = family[order[1:]] == family[order[:-1]]
    rows, kin = order[1:][same], order[:-1][same]
    within = _unlike(targets, rows, kin).sum()
    between = _unlike(targets, rows, np.random.default_rng(0).permutation(kin)).sum()
    return _clearly_less(within, between, 0.7)


def _clearly_less(count: float, other: float, ratio: float) -> bool:
    return bool(count < ratio * other and other - count > 3 * np.sqrt(other))


def _to_points(matrix: NDArray, columns: Sequence[Column]) -> NDArray[np.float32]:
    """Return [rows, 16]: a random projection that about keeps distances between scaled rows."""
    rng = np.random.default_rng(0)
    points = np.zeros((len(matrix), _DIMENSIONS), np.float32)
    ranks = np.zeros(matrix.shape[::-1], np.float32)
    for position, (column, cells) in enumerate(zip(columns, matrix.T, strict=True)):
        if column.kind == "category":
            places = rng.standard_normal((len(column.categories) + 1, _DIMENSIONS), np.float32)
            points += places[np.nan_to_num(cells, nan=-1).astype(int)]
        else:
            ranks[position] = _standard_ranks(cells)
    points += ranks.T @ rng.standard_normal((len(columns), _DIMENSIONS), np.float32)
    return points / np.float32(np.sqrt(_DIMENSIONS))


def _standard_ranks(cells: NDArray) -> NDArray:
    """Scale a column by rank, as a long tail would make all other rows look alike."""
    known = cells[~np.isnan(cells)]
    if not len(known) or known.min() == known.max():
        return np.zeros_like(cells)
    marks = np.r_[known.min(), known[:: len(known) // _MARKS + 1], known.max()]
    values, counts = np.unique(marks, return_counts=True)
    ranks = np.interp(cells, values, counts.cumsum() - counts / 2)
    return np.nan_to_num((ranks - np.nanmean(ranks)) / np.nanstd(ranks))


def _nearest(points: NDArray, queries: NDArray) -> tuple[NDArray, NDArray]:
    """Return the distances and positions of the nearest other rows, as [queries, neighbours]."""
    # By torch, as importing scikit-learn would take longer than all else on a small table.
    asked, parts = torch.from_numpy(points[queries]).double(), []
    for number, block in enumerate(torch.from_numpy(points).split(_ROWS_AT_ONCE)):
        near = torch.cdist(asked, block.double()).topk(min(_NEIGHBOURS + 1, len(block)), 1, False)
        parts.append((near.values.numpy(), near.indices.numpy() + number * _ROWS_AT_ONCE))
    distances, found = map(np.hstack, zip(*parts, strict=True))
    others = np.lexsort((distances, found == queries[:, None]))[:, :_NEIGHBOURS]
    return np.take_along_axis(distances, others, 1), np.take_along_axis(found, others, 1)


def _gaps(distances: NDArray) -> tuple[NDArray, NDArray]:
    """Return the last neighbour before each row's widest gap, and whether that gap is wide."""
    floored = np.maximum(distances, distances[:, -1:] / 30 + 1e-4)
    ratios = floored[:, 1:] / floored[:, :-1]
    return ratios.argmax(1), ratios.max(1) > _GAP


def _unlike(targets: NDArray, first: NDArray, second: NDArray) -> NDArray:
    """Return how unlike each pair's targets are, from 0 to 1."""
    if targets.dtype.kind != "f":
        return targets[first] != targets[second]
    ranks = pd.Series(targets).rank(pct=True).to_numpy()
    return np.abs(ranks[first] - ranks[second])


def _link(points: NDArray, radius: float) -> NDArray:
    """Return [rows]: a number for each set of rows that steps shorter than `radius` connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    distinct, codes = np.unique(points, axis=0, return_inverse=True)
    # An approximate search, as an exact one in so many dimensions takes quadratic time.
    _, found = KDTree(distinct).query(distinct, 8, eps=0.5, distance_upper_bound=1.5 * radius)
    rows, ranks = np.nonzero(found < len(distinct))
    graph = coo_array((np.ones(len(rows)), (rows, found[rows, ranks])), (len(distinct),) * 2)
    return connected_components(graph, directed=False)[1][codes]
