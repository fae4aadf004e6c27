import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from oodbench.api import Rows
from oodbench.builtin.datasets.entities import entity_splits, holdout_mask
from oodbench.builtin.datasets.table import copies


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=1), st.integers(0, 9))
def test_every_row_is_in_one_part_and_no_entity_is_in_two_roles(pairs, seed):
    entity, env = np.transpose(pairs)
    rows = Rows.of(np.zeros((len(env), 1)), env, env, entity=entity)
    splits = list(entity_splits(rows, "abc", seed, 0.2))
    train, val = (Rows.concat([s.rows for s in splits if s.role == r]) for r in ("train", "val"))

    assert sorted([*train.index, *val.index]) == list(range(len(env)))
    assert not set(train.columns["entity"]) & set(val.columns["entity"])
    assert all((split.rows.env == "abc".index(split.domain)).all() for split in splits)


def test_each_domain_gives_its_share_and_the_seed_says_which():
    entity = np.arange(600) // 4
    domain = (entity >= 50).astype(int)
    masks = [holdout_mask(entity, domain, seed, 0.2) for seed in (0, 1)]

    assert [np.bincount(domain[mask]).tolist() for mask in masks] == [[40, 80]] * 2
    assert (masks[0] != masks[1]).any()


def test_a_rows_nearest_neighbours_are_scipys_wherever_the_rows_are_cut(monkeypatch):
    monkeypatch.setattr(copies, "_ROWS_AT_ONCE", 64)
    points = np.random.default_rng(0).standard_normal((200, 16), np.float32)
    queries = np.array([0, 63, 64, 199])

    distances, neighbours = copies._nearest(points, queries)

    expected = KDTree(points).query(points[queries], range(2, 34))
    np.testing.assert_allclose(distances, expected[0])
    assert np.array_equal(neighbours, expected[1])
