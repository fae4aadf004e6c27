"""The checks that any dataset's splits get before training."""

from dataclasses import replace

import numpy as np
import pytest

from oodbench.api import (
    Array,
    Classification,
    Dataset,
    Regression,
    Rows,
    Score,
    Split,
    UserError,
)
from oodbench.api.text import Texts
from oodbench.data.checks.splits import DataChecks

THREE = Classification(shape=(4,), outputs=3, class_names=("ant", "bee", "cow"))
AMOUNT = Regression(shape=(4,))


class Any(Dataset):
    protocol = task = prepare = lambda *_: None


def splits_of(x, y=None, tested=200, domains=2):
    """The last rows are the test, and the others are dealt among training domains."""
    rows = Rows.of(x, np.arange(len(x)) // domains % 3 if y is None else y)
    train = [Split(f"d{i}", "train", rows[i:-tested:domains]) for i in range(domains)]
    return [*train, Split("far", "test", rows[-tested:])]


def notes(splits, task=THREE, **settings):
    return {note.kind: note.message for note in DataChecks(Any(**settings)).notes(task, splits)}


def noise(rows=1000, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)


def test_sound_data_gets_no_note():
    assert notes(splits_of(noise())) == {}


@pytest.mark.parametrize("form", [Array, lambda x: Texts([str(row) for row in x])])
def test_copied_rows_are_refused_with_their_count_unless_accepted(form):
    x = noise()
    x[-120:] = x[:120]
    with pytest.raises(UserError, match=r'120 of 200 test rows \(far\).*accept = \["repeated-rows'):
        notes(splits_of(form(x)))
    assert "120 of 200" in notes(splits_of(form(x)), accept=["repeated-rows"])["repeated-rows"]


def test_a_few_repeats_and_a_benchmarks_own_are_only_reported():
    x = noise()
    x[-3:] = x[:3]
    assert notes(splits_of(x))["repeated-rows"].startswith("3 of 200")
    x[-200:] = x[:200]
    published = [replace(split, published=len(split.rows)) for split in splits_of(x)]
    assert notes(published)["repeated-rows"].startswith("200 of 200")


@pytest.mark.parametrize("levels", [2, 4, 6, 10, 20])
def test_repeats_among_discrete_columns_are_chance(levels):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.integers(levels, size=(1000, 4))
        x[-200:, 0] //= 2  # a shift towards some of the values
        assert levels == 20 or "repeated-rows" not in notes(splits_of(x))
        notes(splits_of(x))


def test_twins_that_are_themselves_copies_excuse_nothing():
    every_domain_the_same = np.vstack([np.repeat(noise(200), 2, axis=0), noise(200)])
    resampled = noise()
    resampled[-200:] = resampled[np.random.default_rng(0).integers(150, size=200)]
    blanks = noise()
    blanks[::10] = 0
    blanks[-200:] = blanks[:200]
    for x in (every_domain_the_same, resampled, blanks):
        with pytest.raises(UserError, match="200 of 200 test rows"):
            notes(splits_of(x))


@pytest.mark.parametrize(
    ("part", "words"), [(slice(800), "800 training"), (slice(800, None), "200 test")]
)
def test_inputs_that_are_all_alike_are_refused(part, words):
    x = noise()
    x[part] = 0
    with pytest.raises(UserError, match=f"all {words} rows .* have the same input"):
        notes(splits_of(x))


def test_one_blank_training_domain_is_named():
    x = noise()
    x[1:800:2] = 0
    assert notes(splits_of(x))["alike-inputs"].endswith("in d1")


@pytest.mark.parametrize(
    ("task", "rows", "value", "words"),
    [
        (THREE, 200, -1, "200 of 200 .* the target -1"),
        (THREE, 7, -100, "7 of 200 .* the target -100"),
        (THREE, 200, 99, "the target 99"),
        (THREE, 200, 0, 'the same target, "ant"'),
        (replace(THREE, outputs=4), 200, 3, "classes that no training row has: 3"),
        (AMOUNT, 200, 0, "the same target, 0"),
        (AMOUNT, 40, -999, "40 of 200 .* the target -999"),
        (AMOUNT, 1, np.nan, "1 of 200 .* the target nan"),
    ],
)
def test_placeholders_are_refused(task, rows, value, words):
    y = np.arange(1000) % 3 if task.classes else noise()[:, 0]
    y[-rows:] = value
    with pytest.raises(UserError, match=words):
        notes(splits_of(noise(), y), task)


def test_a_test_of_one_class_is_only_reported_where_domains_are_like_that():
    y = np.arange(1000) % 2
    y[-200:] = 0
    assert "same target" in notes(splits_of(noise(), y))["placeholder-targets"]


def test_a_class_that_training_lacks_and_a_small_split_are_named():
    y = np.arange(1000) // 2 % 2
    y[-2:] = 2
    found = notes(splits_of(noise(), y, tested=6))
    assert found["unseen-classes"].startswith("2 of 6 test rows")
    assert found["unseen-classes"].endswith('"cow"')
    assert found["few-rows"].endswith("far has 6 rows")


def test_small_validation_splits_matter_only_if_each_is_scored_apart():
    splits = splits_of(noise())
    splits += [Split(f"v{i}", "val", Rows.of(noise(5, i + 1), [0] * 5)) for i in range(6)]
    assert "v0 has 5 rows" in notes(splits)["few-rows"]
    assert notes(splits, replace(THREE, val=Score(pooled=True))) == {}


def test_each_input_is_hashed_once_for_all_held_out_domains():
    hashed = []

    class Counting(Array):
        def row_keys(self, index):
            hashed.append(len(index))
            return super().row_keys(index)

    checks, x = DataChecks(Any()), noise()
    for tested in (100, 200, 300):
        checks.notes(THREE, splits_of(Counting(x), tested=tested))
    assert hashed == [1000]
