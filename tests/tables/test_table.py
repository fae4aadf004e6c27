import json

import numpy as np
import pandas as pd
import pytest
import torch
from harness import run_spec
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from text import miniatures

from oodbench.api import Rows, UserError
from oodbench.builtin.datasets.table.dataset import Table
from oodbench.builtin.datasets.table.tasks import TableRegression
from oodbench.spec import load_study
from oodbench.store import query

SPEC = """
seeds = [0]
search.name = "none"
optimizers = [{ name = "adam" }]
algorithms = [{ name = "erm" }]

[[datasets]]
name = "table"
path = "rows.csv"
target = "y"
domain = "site"
test = "c"
"""
CLEAN = "x,z,y,site\n1.5,1000,cat,EU\n2.5,2000,dog,EU\n-3,3000,cat,NA\n4,4500.5,dog,NA\n"


def table(folder, text, **settings):
    path = folder / "rows.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Table(**{"path": path, "inputs": "x", "target": "y", "domain": "site"} | settings)


def rows_of(dataset):
    """Return all rows, in the table's order."""
    rows = Rows.concat([split.rows for split in dataset.prepare(None, 0)])
    return rows[np.argsort(rows.index)]


def values_of(rows):
    return rows.inputs.read(rows.index)


def with_targets(folder, targets, **settings):
    lines = [f'{row},"{target}",{"ab"[row % 2]}' for row, target in enumerate(targets * 2)]
    return table(folder, "\n".join(["x,y,site", *lines]), **settings)


def houses(rows=600):
    """Return columns on scales that no network trains on as they are. Site c is far larger."""
    rng = np.random.default_rng(0)
    site = np.array(list("abc"))[np.arange(rows) % 3]
    area, share = rng.normal(9000 + 1000 * (site == "c"), 1000), rng.normal(1e-3, 1e-4, rows)
    price = 5e5 + 50 * (area - 9000) + 5e8 * (share - 1e-3)
    return pd.DataFrame({"area": area, "share": share, "same": 7, "y": price, "site": site})


def selected(study):
    return query(study, "SELECT * FROM checkpoints ORDER BY val_score DESC, step").iloc[0]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        f"Survey of 2024,,,\n,,,\n{CLEAN},,,\n".encode(),
        CLEAN.replace(",", " , ").replace("site", "Site").encode(),
        CLEAN.replace("4500.5", '"4,500.50"').encode(),
    ],
)
def test_a_table_saved_by_a_spreadsheet_reads_like_a_clean_one(tmp_path, saved):
    dataset = table(tmp_path, saved, inputs=("x", "z"))
    rows = rows_of(dataset)

    assert dataset.domains() == ("EU", "NA")
    assert values_of(rows).tolist() == [[1.5, 1000], [2.5, 2000], [-3, 3000], [4, 4500.5]]
    assert (rows.targets.tolist(), rows.env.tolist()) == ([0, 1, 0, 1], [0, 0, 1, 1])


def test_parquet_reads_as_its_csv_does(tmp_path):
    columns = {"x": [1, 2, 3, 4], "z": [True, False] * 2, "y": pd.Categorical(list("uvvu"))}
    frame = pd.DataFrame(columns | {"site": [9.0, 9.0, 10.0, 10.0]})
    csv = table(tmp_path, frame.to_csv(), inputs=("x", "z"))
    frame.to_parquet(tmp_path / "rows.parquet")

    for dataset in (csv, csv.model_copy(update={"path": tmp_path / "rows.parquet"})):
        assert dataset.domains() == ("9", "10")
        assert values_of(rows_of(dataset)).tolist() == [[1, 1], [2, 0], [3, 1], [4, 0]]
        assert rows_of(dataset).targets.tolist() == [0, 1, 1, 0]


def test_text_stays_text_and_rows_are_numbered_from_the_header(tmp_path):
    lines = [[text, "uv"[i % 2], "ab"[i // 3]] for i, text in enumerate(miniatures.AWKWARD)]
    miniatures.write_csv(tmp_path / "written.csv", [["Title"], ["x", "y", "site"], *lines])
    rows = rows_of(table(tmp_path, (tmp_path / "written.csv").read_bytes()))

    assert values_of(rows) == miniatures.AWKWARD
    assert rows.columns["name"].tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("targets", "settings", "expected"),
    [
        (["NA", "None", "yes"], {}, [0, 1, 2]),
        (["10", "2", "2.0", "-1"], {}, [2, 1, 1, 0]),
        (["caf\u00e9", "cafe\u0301", "tea"], {}, [0, 0, 1]),
        (["a", "A"], {"exact_names": True}, [1, 0]),
        (["hot", "wet", "hot|wet"], {"exact_names": True}, [0, 2, 1]),
        (["good", "very good", "bad", "very bad"], {}, [1, 3, 0, 2]),
        (["wed, apart", "wed, together"], {}, [0, 1]),
        (["TRUE", "FALSE"], {}, [1, 0]),
        (["0.5", "2"], {}, [0.5, 2.0]),
        ([str(age) for age in range(30, 60)], {}, [float(age) for age in range(30, 60)]),
        (["1", "5"], {"problem": "regression"}, [1.0, 5.0]),
        (["1", "2", "other"], {"problem": "classification"}, [0, 1, 2]),
    ],
)
def test_targets_are_classes_or_amounts(tmp_path, targets, settings, expected):
    dataset = with_targets(tmp_path, targets, **settings)

    assert rows_of(dataset).targets.tolist() == expected * 2
    assert dataset.task().classes == (
        None if isinstance(expected[0], float) else len(set(expected))
    )


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["1.5", "2.5", "high"], r'row 4, column "y".*"high" is not a finite number'),
        (["hot", "wet", "hot|wet"], r'row 4, column "y".*holds several labels'),
        (["a; b", "b; c", "a; c"], "holds several labels"),
        (["['a']", "['b']", "['a', 'b']"], "holds several labels"),
        (["0", "1", "0 1"], "holds several labels"),
        (["cat"], "every row has the same class"),
        (list(range(30)), "may be classes or amounts"),
        ([f"{n} mg" for n in range(30)], "write them as plain numbers"),
    ],
)
def test_a_doubtful_target_is_not_guessed_at(tmp_path, targets, message):
    with pytest.raises(UserError, match=message):
        with_targets(tmp_path, targets).task()


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (CLEAN.replace("2.5", "2.5 kg"), [], r'row 3, column "x": "2.5 kg"'),
        (CLEAN.replace("2.5", "1e300"), [], "too large"),
        (CLEAN.replace("dog,NA", "dog,eu."), [], r'row 5, column "site": "eu." looks like "EU"'),
        (CLEAN.replace("NA", "EU"), [], "two or more"),
        (CLEAN, ["domain=sight"], 'no column "sight". Did you mean "site"'),
        (CLEAN, ['inputs=["x", "y"]'], "cannot also be an input"),
        (CLEAN, ['inputs=["x", "Y"]'], "another way"),
        (CLEAN, ["score=worst-group"], "needs columns in `groups`"),
        (CLEAN, ["split=z"], "is not train, val or test"),
        (CLEAN, ["path=other.csv"], "is not a file"),
        (CLEAN, [], 'no domain "c"'),
    ],
)
def test_a_mistake_is_named_while_the_spec_is_read(tmp_path, text, overrides, message):
    table(tmp_path, text)
    (tmp_path / "spec.toml").write_text(f'{SPEC}inputs = "x"')

    with pytest.raises(UserError, match=message):
        load_study(tmp_path / "spec.toml", [f"datasets.0.{setting}" for setting in overrides])


def test_an_edited_table_is_read_again(tmp_path):
    assert table(tmp_path, CLEAN).domains() == ("EU", "NA")
    assert table(tmp_path, CLEAN.replace("EU", "Asia")).domains() == ("Asia", "NA")


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_regression_on_any_scale_works_and_its_weights_hold_the_training_rows_scale(
    tmp_path, optimizer
):
    frame = houses()
    dataset = table(tmp_path, frame.to_csv(), inputs=("area", "share", "same"))
    spec = f'{SPEC}inputs = ["area", "share", "same"]\nmodel = "linear"\ntrain.steps = 401'
    study = run_spec(tmp_path, spec, f"optimizers.0.name={optimizer}", "optimizers.0.lr=0.02")

    best = query(study, "SELECT * FROM checkpoints ORDER BY val_score, step").iloc[0]
    assert best.ood_score < 1e-3 * frame.y.var()
    [path] = study.rglob("weights.safetensors")
    weights = {key: value.numpy() for key, value in load_file(path).items()}
    parts = [split.rows.index for split in dataset.prepare(None, 0) if split.name in "a/in b/in"]
    train, x = frame.iloc[np.concatenate(parts)], frame[["area", "share", "same"]].to_numpy()
    assert weights["features.0.mean"] == pytest.approx(train[["area", "share", "same"]].mean())
    assert weights["head.1.mean"] == pytest.approx(train.y.mean())
    standard = (x - weights["features.0.mean"]) * weights["features.0.gain"]
    predicted = standard @ weights["head.0.weight"][0] + weights["head.0.bias"]
    predicted = predicted * weights["head.1.std"] + weights["head.1.mean"]
    assert predicted == pytest.approx(frame.y.to_numpy(), rel=0.02)


def test_held_out_rows_change_nothing_that_is_trained(tmp_path):
    def weights(folder, frame):
        folder.mkdir()
        frame.to_csv(folder / "rows.csv")
        study = run_spec(folder, f'{SPEC}inputs = ["area", "share", "plan"]\ntrain.steps = 20')
        return next(study.rglob("weights.safetensors")).read_bytes()

    frame = houses(60).assign(plan=["m", "n"] * 30)
    changed = frame.copy()
    changed.loc[changed.site == "c", ["plan", "share"]] = ["z", np.nan]
    changed.loc[changed.site == "c", ["area", "y"]] *= 100
    assert weights(tmp_path / "one", frame) == weights(tmp_path / "two", changed)


@given(st.floats(0.01, 1e4), st.floats(-10, 10))
def test_a_regressions_loss_and_irm_gradient_do_not_depend_on_the_targets_units(scale, shift):
    # Standardised, the targets are -1 and 1 and the outputs 0.5 and 2.
    targets, outputs = (scale * (torch.tensor(v) + shift) for v in ([-1.0, 1], [[0.5], [2]]))
    task = TableRegression(shape=(1,), groups=()).fitted(Rows.of(np.zeros((2, 1)), targets))

    assert task.losses(outputs, targets).tolist() == pytest.approx([2.25, 1], rel=1e-4)
    assert task.slopes(outputs, targets).tolist() == pytest.approx([1.5, 4], rel=1e-4)


def test_numbers_classify_with_the_defaults_and_groups_are_scored(tmp_path):
    frame = houses().assign(y=lambda f: np.where(f.y > 5e5, "dear", "cheap"), old="no")
    frame.loc[(frame.index % 2 == 0) & ((frame.site != "c") | (frame.y == "dear")), "old"] = "yes"
    frame.to_csv(tmp_path / "rows.csv")
    spec = f'{SPEC}inputs = ["area", "share"]\ngroups = ["old", "y"]\ntrain.steps = 201'
    study = run_spec(tmp_path, spec)

    assert selected(study).ood_score > 0.95
    assert selected(study).val_score == selected(study).id_score
    empty = query(study, "SELECT split FROM splits WHERE size = 0 AND split LIKE 'c/in%'")
    assert empty.split.tolist() == ["c/in [group old=yes,y=cheap]"]
    found = query(study, "SELECT metric, value FROM metrics WHERE split = 'c/in' AND step = 200")
    groups = found[found.metric.str.startswith("accuracy/")].value
    assert len(groups) == 3
    assert found.set_index("metric").value["worst_group_accuracy"] == groups.min() > 0.8


def test_a_split_column_fixes_the_test_rows_and_groups_become_environments(tmp_path):
    lines = [
        f"{i},{'uv'[i % 2]},{'pq'[i // 2 % 2]},{'Train' if i < 20 else 'test'}" for i in range(24)
    ]
    settings = {"domain": None, "split": "part", "groups": ("g", "y"), "score": "worst-group"}
    dataset = table(tmp_path, "\n".join(["x,y,g,part", *lines]), **settings)
    splits = {split.name: split.rows for split in dataset.prepare(None, 0)}

    assert not dataset.domains()
    assert [len(splits[name]) for name in ("train", "val")] == [16, 4]
    assert splits["test"].index.tolist() == [20, 21, 22, 23]
    assert rows_of(dataset).env.tolist() == [0, 1, 2, 3] * 6
    assert dataset.task().val.metric == dataset.task().ood.metric == "worst_group_accuracy"
    assert dataset.protocol().train["balance"] is False


def test_a_text_column_trains_a_transformer(tmp_path):
    words = ["kind", "rude"]
    lines = [[f"{'it is ' * (i % 5)}{words[i % 2]}", words[i % 2], "abc"[i % 3]] for i in range(90)]
    miniatures.write_csv(tmp_path / "rows.csv", [["comment", "y", "site"], *lines])
    miniatures.save_model(tmp_path / "model")
    spec = f'{SPEC}inputs = "comment"\nmodel.arch = "model"\ntrain.steps = 51'
    study = run_spec(tmp_path, spec, "optimizers.0.lr=1e-2")

    assert selected(study).ood_score == 1
    params = json.loads(query(study, "SELECT params FROM trials").params[0])
    assert params["model"]["name"] == "transformers"


def photographs(folder):
    (folder / "photos").mkdir()
    for row in range(30):
        Image.new("RGB", (12, 10), ["red", "blue"][row % 2]).save(folder / f"photos/{row}.PNG")
    lines = [f"photos\\{row}.PNG,{row % 2},{'abc'[row % 3]}" for row in range(30)]
    return table(folder, "\n".join(["x,y,site", *lines]), image_size=8)


def test_image_paths_start_from_the_tables_folder_and_name_the_rows(tmp_path):
    dataset = photographs(tmp_path)
    spec = f'{SPEC}inputs = "x"\nimage_size = 8\nmodel = "linear"\ntrain.steps = 20'
    study = run_spec(tmp_path, spec, "optimizers.0.lr=1e-2")

    assert dataset.protocol().model["name"] == "timm"
    assert rows_of(dataset).columns["name"][:2].tolist() == ["photos/0.PNG", "photos/1.PNG"]
    assert selected(study).ood_score == 1


@pytest.mark.parametrize("inputs", ["x", None])
def test_numbered_files_are_images_and_not_numbers_with_a_unit(tmp_path, inputs):
    for number in range(30):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number}.png")
    lines = [f"{number}.png,{number % 2},{'abc'[number % 3]}" for number in range(30)]

    dataset = table(tmp_path, "\n".join(["x,y,site", *lines]), inputs=inputs)

    assert dataset.task().modality == "image"


def test_a_missing_image_is_named_and_its_path_is_never_taken_for_text(tmp_path):
    dataset = photographs(tmp_path)
    (tmp_path / "photos" / "0.PNG").unlink()

    with pytest.raises(UserError, match=r"photos/0\.PNG: No such file"):
        rows_of(dataset)
