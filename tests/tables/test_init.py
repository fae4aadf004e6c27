import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tables.saved import visits
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.spec import load_study
from oodbench.util.errors import UserError


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def started(source, *options):
    """Return the dataset of the spec that is written, which must be valid, and what is said."""
    result = CliRunner().invoke(app, ["init", "--from", source, *options], catch_exceptions=False)
    [spec] = Path().glob("*.toml")
    assert load_study(spec).cells
    return tomllib.loads(spec.read_text())["datasets"][0], result.stdout


def test_roles_are_guessed_and_each_guess_is_said():
    frame = visits(patient_id=np.arange(300) % 150, bill=lambda f: (f.y == "ill") * 90)
    frame.rename(columns={"y": "Outcome", "site": 'Hospital\n"name"'}).to_excel("my visits.xlsx")
    dataset, said = started("my visits.xlsx")

    assert dataset == {
        "name": "table",
        "path": "my visits.xlsx",
        "sheet": "Sheet1",
        "target": "Outcome",
        "domain": 'Hospital\n"name"',
        "entity": "patient_id",
        "ignore": ["bill"],
    }
    assert 'Guessed target = "Outcome"' in said


def test_what_cannot_be_guessed_is_asked_for():
    visits().assign(site=[1, 2, 3] * 100).to_csv("rows.csv", index=False, header=False)

    with pytest.raises(UserError, match=r"(?s)Name it with --domain.*column_3"):
        started("rows.csv")
    assert not list(Path().glob("*.toml"))
    dataset, _ = started("rows.csv", "--domain", "column_3")
    assert (len(dataset["columns"]), dataset["target"]) == (4, "column_4")


def test_a_test_file_is_found_beside_a_training_file():
    visits()[:200].to_csv("train.csv")
    visits()[200:].to_csv("test.csv")
    dataset, _ = started(".")

    assert (dataset["path"], dataset["test_path"]) == ("train.csv", "test.csv")


def test_dates_split_a_table_without_domains():
    visits(site=pd.date_range("2024-01-01", periods=300)).to_parquet("rows.parquet")

    assert started("rows.parquet")[0]["time"] == "site"


@pytest.mark.parametrize(
    ("parents", "layout"),
    [(["day", "night"], "domain/class"), (["train", "test"], "split/class"), ([""], "class")],
)
def test_a_folder_of_images_gets_its_layout(parents, layout):
    for parent in parents:
        for n in range(12):
            (folder := Path("photos", parent, ["cat", "dog"][n % 2])).mkdir(0o777, True, True)
            Image.new("RGB", (8, 8), (n, 0, 0)).save(folder / f"{n}.png")

    assert started("photos")[0]["layout"] == layout
