"""`oodbench predict`, held to what the study stored of the same rows."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from export.clinics import study_of, visits
from harness import run_spec
from images.miniatures import write_folders, write_tiny_resnet
from reports.studies import cli
from text.miniatures import WORDS, save_model

from oodbench.api import Array, Classification, NewRows
from oodbench.builtin.datasets.table.dataset import Table
from oodbench.export.predicting import Tally
from oodbench.store import query
from oodbench.util.errors import UserError

BRIEF = (
    'search.name = "none"\n[[datasets]]\ntrain = { steps = 4, eval_every = 2, batch_size = 8 }\n'
)


def predicted(path, *options):
    """Return the table, and what was said beside it."""
    result = cli("predict", "best", path, *options)
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False), result.stderr


def assert_as_stored(table, study):
    stored = query(study, "FROM predictions")
    ours, probabilities = table.iloc[stored.row], table.filter(like="probability_")
    classes = probabilities.columns.str.removeprefix("probability_")
    assert len(stored)
    assert ours.prediction.tolist() == classes[stored.prediction.astype(int)].tolist()
    assert probabilities.max(axis=1)[stored.row].tolist() == pytest.approx(
        stored.confidence.tolist(), abs=1e-4
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, study_of(folder, 'datasets.0.model="tabular"')[:2]


def test_columns_in_any_order_give_the_stored_predictions_and_their_score(plain, tmp_path):
    (rows := visits())[["y", "ward", "b", "a"]].to_csv(tmp_path / "new.csv", index=False)
    table, said = predicted(tmp_path / "new.csv", *plain[1])

    assert_as_stored(table, plain[1][1])
    assert table.row.tolist() == list(range(1, 301))
    assert f"accuracy {(table.prediction == rows.y).mean():.1%} on 300 rows" in said


def test_rows_without_a_known_target_are_predicted_and_not_scored(plain, tmp_path):
    rows = visits(10)
    rows.loc[:2, "y"] = ["", "other", "?"]
    rows.to_csv(tmp_path / "some.csv", index=False)
    rows.drop(columns="y").to_csv(tmp_path / "none.csv", index=False)

    assert "on 7 rows" in predicted(tmp_path / "some.csv", *plain[1])[1]
    assert "accuracy" not in predicted(tmp_path / "none.csv", *plain[1])[1]


def test_no_input_is_overwritten_and_no_half_file_left(plain, tmp_path):
    folder, options = plain
    visits(10).to_csv(new := tmp_path / "new.csv", index=False)
    (tmp_path / "link.csv").symlink_to(new)
    for out in (new, tmp_path / "link.csv", folder / "rows.csv", options[1] / "results.duckdb"):
        with pytest.raises(UserError, match="would overwrite"):
            cli("predict", "best", new, "--out", out, *options)

    cli("predict", "best", new, "--out", out := tmp_path / "out.csv", *options)
    before = out.read_text()
    new.write_text(new.read_text() + "many,0,day,east,low\n")
    with pytest.raises(UserError, match="many"):
        cli("predict", "best", new, "--out", out, *options)
    assert out.read_text() == before
    assert len(list(tmp_path.iterdir())) == 3


def test_a_regression_is_in_the_targets_units(tmp_path):
    options = study_of(tmp_path, rows=visits(classes=()))
    table, said = predicted(tmp_path / "rows.csv", *options)

    stored = query(options[1], "FROM predictions")
    assert list(table) == ["row", "prediction"]
    assert table.prediction[stored.row].tolist() == pytest.approx(stored.prediction.tolist())
    assert "mae" in said


def test_class_names_stay_text(tmp_path):
    options = study_of(tmp_path, rows=visits(classes=("=1+1", 'say "a"', "naïve")))
    table, _ = predicted(tmp_path / "rows.csv", *options)

    assert set(table.prediction) == {"'=1+1", 'say "a"', "naïve"}


def test_a_model_with_its_own_encode_predicts_without_being_portable(tmp_path):
    options = study_of(tmp_path, 'datasets.0.model="encoding"')

    assert_as_stored(predicted(tmp_path / "rows.csv", *options)[0], options[1])


def test_rows_that_sway_each_other_are_mixed_however_the_file_is_read(tmp_path, monkeypatch):
    options = study_of(tmp_path, 'datasets.0.model.network="Centred"')
    visits().sort_values("y").to_csv(tmp_path / "sorted.csv", index=False)
    at_once, _ = predicted(tmp_path / "sorted.csv", *options)

    def in_tens(self, path, legend, own=Table.read_new):
        [rows] = own(self, path, legend)
        return (NewRows(None, Array(part)) for part in rows.inputs.values.split(10))

    monkeypatch.setattr(Table, "read_new", in_tens)
    pd.testing.assert_frame_equal(predicted(tmp_path / "sorted.csv", *options)[0], at_once)


@pytest.mark.parametrize("frozen", ["false", "true"])
def test_a_folder_of_images(tmp_path, frozen):
    write_tiny_resnet(tmp_path / "tiny")
    photos = write_folders(tmp_path / "photos")
    domain = min(path.name for path in photos.iterdir())
    spec = BRIEF + f'name = "image-folder"\npath = "photos"\nimage_size = 32\ntest = "{domain}"\n'
    study = run_spec(tmp_path, spec + f'model = {{ arch = "tiny", frozen = {frozen} }}')
    table, said = predicted(photos, "--study", study)

    assert_as_stored(table, study)
    assert (photos / table.name[0]).is_file()
    assert "accuracy" in said


@pytest.mark.parametrize(("kind", "inputs"), [("gpt2", '"text"'), ("bert", '["text", "reply"]')])
def test_texts_and_pairs(tmp_path, kind, inputs):
    save_model(tmp_path / "tiny", kind)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(4, 30))) for _ in range(60)]
    rows = pd.DataFrame({"text": texts[:30], "reply": texts[30:], "y": ["yes", "no"] * 15})
    rows.assign(part=["train", "val", "test"] * 10).to_csv(tmp_path / "rows.csv", index=False)
    spec = BRIEF + f'name = "table"\npath = "rows.csv"\ntarget = "y"\ninputs = {inputs}\n'
    study = run_spec(tmp_path, spec + 'split = "part"\nmodel = { arch = "tiny", max_tokens = 12 }')

    assert_as_stored(predicted(tmp_path / "rows.csv", "--study", study)[0], study)


def test_the_main_score_counts_every_row_and_the_others_a_bounded_sample():
    tally = Tally(Classification(shape=(1,), outputs=2))
    for target in (0, 0, 0, 1):
        tally.add(torch.tensor([[1.0, 0]]).expand(50_000, 2), np.full(50_000, target))

    assert list(tally.lines())[1:3] == [
        "accuracy 75.0% on 200,000 rows",
        "balanced_accuracy 50.0% on a random 100,000 of them",
    ]
