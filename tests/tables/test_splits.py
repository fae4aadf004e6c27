import numpy as np
import pandas as pd
import pytest
from harness import run_spec
from tables.saved import by_role, opened, raw_values, visits

from oodbench.api import UserError
from oodbench.store import query

SPEC = """
seeds = [0]
search.name = "none"

[[datasets]]
name = "table"
path = "rows.csv"
target = "y"
domain = "site"
test = "east"
model = "linear"
train = { steps = 101, batch_size = 64 }
"""


def last_checkpoint(folder, frame, settings=""):
    opened(folder, frame)
    study = run_spec(folder, SPEC + settings, "optimizers.0.lr=0.05")
    return query(study, "FROM checkpoints ORDER BY step").iloc[-1]


def patients(noise=0.05, **columns):
    """Return five visits of each of 90 patients, whose labels are random."""
    rng = np.random.default_rng(0)
    who = np.arange(450) // 5
    x = rng.normal(size=(90, 6))[who] + noise * rng.normal(size=(450, 6))
    frame = pd.DataFrame(x, columns=list("abcdef"))
    frame = frame.assign(site=who % 3, y=rng.integers(2, size=90)[who])
    return frame.assign(**{name: make(who) for name, make in columns.items()}), who


def test_a_title_row_does_not_change_the_data(tmp_path):
    dataset = opened(tmp_path, visits())
    before = by_role(dataset)["train"]
    dataset.path.write_text(f"Visits of 2024\n\n{dataset.path.read_text()}")
    after = by_role(dataset)["train"]

    assert after.inputs.fingerprint == before.inputs.fingerprint
    assert after.columns["name"].tolist() == before.columns["name"].tolist()


def test_the_worst_group_is_the_worst_of_all_validation_rows(tmp_path):
    frame = visits(3000)
    frame.loc[frame.site == "south", "y"] = np.random.default_rng(1).choice(["ill", "well"], 1000)
    found = last_checkpoint(tmp_path, frame, 'groups = "site"\nscore = "worst-group"')

    assert found.val_score == pytest.approx(0.5, abs=0.08)  # the mean over domains is 0.7


def test_a_domain_of_a_few_rows_does_not_sway_the_id_score(tmp_path):
    tiny = pd.DataFrame({"a": 3 + np.arange(5), "b": 3, "site": "tiny", "y": "well"})

    assert last_checkpoint(tmp_path, pd.concat([visits(900), tiny])).id_score > 0.85


def test_any_metric_of_the_task_can_be_the_score(tmp_path):
    task = opened(tmp_path, visits(), score="auroc").task()

    assert {score.metric for score in (task.val, task.id, task.ood)} == {"auroc"}
    assert task.class_names == ("ill", "well")
    with pytest.raises(UserError, match='there is no "mae"'):
        opened(tmp_path, visits(), score="mae").task()


@pytest.mark.parametrize("placeholder", ["-1", "", "?", "NA", "unknown", "-999", "unlabeled"])
@pytest.mark.parametrize("settings", [{}, {"domain": None, "split": "part"}])
def test_a_test_without_labels_is_refused(tmp_path, placeholder, settings):
    frame = visits(part=["test", "train", "train"] * 100)
    frame["y"] = (frame.y == "ill").astype(int).astype(str).mask(frame.site == "east", placeholder)

    with pytest.raises(UserError, match=r'row 2, column "y".*cannot be scored'):
        opened(tmp_path, frame, **settings).task()


@pytest.mark.parametrize("column", ["y", "site"])
def test_rows_without_a_target_or_a_domain_are_left_out_and_counted(tmp_path, column):
    frame = visits().astype(str)
    frame.loc[[3, 4], [column, "b"]] = [["", "1"], ["NA", "NA"]]
    dataset = opened(tmp_path, frame)

    assert len(raw_values(dataset)) == 298
    assert (len(dataset.domains()), dataset.task().classes) == (3, 2)
    assert dataset.notes() == (
        f'2 of 300 rows have no "{column}" and are left out, starting with row 5 of rows.csv.',
    )


@pytest.mark.parametrize(
    ("noise", "columns", "settings", "note"),
    [
        (1, {"p": lambda who: who}, {"entity": "p"}, ""),
        (1, {"patient": lambda who: who}, {}, 'set entity = "patient"'),
        (0.3, {"p": lambda who: who}, {"inputs": list("abcdef")}, 'set entity = "p"'),
        (0.05, {}, {}, "450 of 450 rows are near-copies"),
        (0, {}, {}, "450 of 450 rows are near-copies"),
        (
            0.05,
            {"part": lambda who: np.where(who < 70, "train", "test")},
            {"split": "part"},
            "near",
        ),
    ],
)
def test_a_patients_visits_stay_on_one_side_of_validation(tmp_path, noise, columns, settings, note):
    frame, who = patients(noise, **columns)
    dataset = opened(tmp_path, frame, **settings)
    rows = by_role(dataset)

    assert not set(who[rows["train"].index]) & set(who[rows["val"].index])
    assert len(rows["val"]) / (len(rows["train"]) + len(rows["val"])) == pytest.approx(
        0.2, abs=0.02
    )
    assert note in " ".join(dataset.notes())


@pytest.mark.parametrize("levels", [2, 5, 12, 10**6])
@pytest.mark.parametrize("width", [2, 6])
def test_repeats_that_chance_explains_change_nothing(tmp_path, levels, width):
    x = np.random.default_rng(0).integers(levels, size=(600, width))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=x.sum(1) % 2, site=["p", "q"] * 300)

    assert opened(tmp_path, frame).notes() == ()


def test_an_entity_of_the_held_out_domain_is_not_trained_on_elsewhere(tmp_path):
    frame = visits(who=np.r_[np.arange(150) // 3, 50 + np.arange(150)])
    opened(tmp_path, frame)
    study = run_spec(tmp_path, f'{SPEC}entity = "who"')
    sizes = query(study, "SELECT sum(size) AS n FROM splits WHERE role IN ('train', 'val')")

    assert sizes.n[0] == 100


@pytest.mark.parametrize(
    ("settings", "sizes"), [({}, [192, 48, 60]), ({"test_from": "2024-02-20"}, [120, 30, 150])]
)
def test_time_puts_training_before_validation_before_the_test(tmp_path, settings, sizes):
    day = np.random.default_rng(0).permutation(300) // 3
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")).strftime("%m/%d/%Y")
    dataset = opened(tmp_path, visits(date=dates), domain=None, time="date", **settings)
    rows = by_role(dataset)
    train, val, test = (day[rows[role].index] for role in ("train", "val", "test"))

    assert [len(train), len(val), len(test)] == sizes
    assert train.max() < val.min() <= val.max() < test.min()
    assert rows["train"].env_count == 3
    assert "date" not in dataset.legend(None)["columns"]


def test_files_may_differ_in_format_and_order_and_be_the_domains_or_the_test(tmp_path):
    frame = visits().drop(columns="site")
    paths = [tmp_path / "old.csv", tmp_path / "new.xlsx"]
    frame[:200].to_csv(paths[0], sep=";", decimal=",", index=False)
    frame[200:][["y", "b", "a"]].assign(y=lambda f: f.y + ".").to_excel(paths[1], index=False)
    several = opened(tmp_path, frame, path=paths, domain=None)
    two = opened(tmp_path, frame, path=paths[0], test_path=paths[1], domain=None)

    assert two.task().class_names == ("ill", "well")
    assert several.domains() == ("old", "new")
    np.testing.assert_allclose(raw_values(several), frame[["a", "b"]], rtol=1e-6)
    assert by_role(two)["test"].index.tolist() == list(range(200, 300))
    frame[200:].assign(a=["1.5"] * 99 + ["high"]).to_excel(paths[1], index=False)
    with pytest.raises(UserError, match=r'new\.xlsx, row 101, column "a": "high"'):
        several.task()
