import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import run_spec
from text import miniatures

from oodbench.api import Rows, Train, UserError
from oodbench.builtin.datasets.wilds import files as wilds_files
from oodbench.builtin.datasets.wilds.text import Amazon, CivilComments
from oodbench.data.sampling import Sampler
from oodbench.spec import load_study
from oodbench.store import query

SPEC = Path(__file__).parents[2] / "benchmarks" / "wilds.toml"
METRIC = {Amazon: "10th_percentile_accuracy", CivilComments: "worst_group_accuracy"}


def splits_of(dataset, raw):
    return {split.name: split.rows for split in dataset().prepare(raw, 0)}


def measure(dataset, rows):
    task = dataset().task()
    guesses = miniatures.guesses(rows.targets, task.outputs)
    return task.metrics(torch.eye(task.outputs)[guesses], rows)


def texts_of(rows):
    return rows.inputs.load(rows.index, None)


# From `eval` of wilds 2.0.0, on the same folders and predictions.
@pytest.mark.parametrize(
    ("folder", "dataset", "split", "size", "average", "score"),
    [
        (None, Amazon, "train", 104, 0.8461539, 0.6666667),
        (None, Amazon, "val", 192, 0.7864583, 0.5618182),
        (None, Amazon, "id_val", 32, 0.78125, 0.0),
        (None, Amazon, "test", 216, 0.787037, 0.5638889),
        (None, Amazon, "id_test", 16, 0.8125, 0.0),
        (None, CivilComments, "train", 200, 0.785, 0.6315789),
        (None, CivilComments, "val", 200, 0.785, 0.7096774),
        (None, CivilComments, "test", 200, 0.785, 0.6444445),
        ("wilds-sample", Amazon, "val", 1913, 0.8065865, 0.5),
        ("wilds-sample", Amazon, "test", 1995, 0.8090225, 0.5),
        ("wilds-sample", CivilComments, "val", 291, 0.7938144, 0.625),
        ("wilds-sample", CivilComments, "test", 458, 0.8078603, 0.7173913),
    ],
)
def test_metrics_equal_those_of_wilds(
    wilds, real_data, folder, dataset, split, size, average, score
):
    rows = splits_of(dataset, real_data(folder) if folder else wilds)[split]
    metrics = measure(dataset, rows)

    assert len(rows) == size
    assert metrics["accuracy"] == pytest.approx(average, abs=1e-6)
    assert metrics[METRIC[dataset]] == pytest.approx(score, abs=1e-6)


def test_each_of_the_16_groups_scores_as_in_wilds(wilds):
    metrics = measure(CivilComments, splits_of(CivilComments, wilds)["test"])

    for identity, expected in {
        "male": (0.71875, 0.75),
        "female": (0.652174, 0.78125),
        "LGBTQ": (0.758621, 0.866667),
        "christian": (0.735294, 0.870968),
        "muslim": (0.722222, 0.862069),
        "other_religions": (0.7, 0.821429),
        "black": (0.756098, 0.821429),
        "white": (0.644444, 0.78125),
    }.items():
        found = [metrics[f"accuracy/{identity},{label}"] for label in ("non-toxic", "toxic")]
        assert found == pytest.approx(expected, abs=1e-6)


def test_reviews_stay_text_and_keep_their_splits_across_blocks(tmp_path, monkeypatch):
    written = miniatures.amazon(tmp_path)
    monkeypatch.setattr("oodbench.data.tables.formats._CHUNK_ROWS", 7)
    monkeypatch.setattr("oodbench.data.tables.formats._CHUNK_CHARACTERS", 300)
    splits = splits_of(Amazon, tmp_path)

    assert texts_of(splits["test"])[-6:] == miniatures.AWKWARD
    for rows in splits.values():
        assert texts_of(rows) == [written[position] for position in rows.columns["name"]]
    assert [splits[name].env_count for name in ("train", "val", "test")] == [24, 24, 24]
    last_words = [text.split()[-1] for text in texts_of(splits["train"])]
    assert last_words == [miniatures.STARS[target] for target in splits["train"].targets]


def test_comments_stay_text(wilds):
    texts = splits_of(CivilComments, wilds)["train"].inputs
    assert texts.load(np.arange(6), None) == miniatures.AWKWARD


def test_files_are_parsed_once_and_known_by_their_content(wilds, tmp_path, monkeypatch):
    def fingerprint(raw):
        return splits_of(Amazon, raw)["train"].inputs.fingerprint

    original = fingerprint(wilds)
    copy = shutil.copytree(wilds, tmp_path / "copy")
    assert fingerprint(copy) == original
    reviews = copy / "amazon_v2.1" / "reviews.csv"
    reviews.write_bytes(reviews.read_bytes().replace(b'"NA"', b'"N/A"'))
    assert fingerprint(copy) != original
    monkeypatch.delattr(wilds_files, "read_chunks")
    assert fingerprint(wilds) == original


@pytest.mark.parametrize(
    ("dataset", "file", "damage", "message"),
    [
        (Amazon, "reviews.csv", lambda data: data[: data.index(b'"U9"')], "row for row"),
        (Amazon, "reviews.csv", lambda data: b"", "is empty"),
        (Amazon, "reviews.csv", lambda data: data.split(b"\n")[0] + b"\n", "has no rows"),
        (
            Amazon,
            "reviews.csv",
            lambda data: data.replace(b",5.0,", b",7.0,"),
            "one of 1, 2, 3, 4, 5",
        ),
        (Amazon, "reviews.csv", lambda data: data.replace(b"overall", b"stars"), "overall"),
        (Amazon, "user.csv", lambda data: data[:-3], "row for row"),
        (Amazon, "user.csv", lambda data: data + b"0\r\n", "row for row"),
        (Amazon, "user.csv", lambda data: data.replace(b"4", b"9"), "should be one of"),
        (
            CivilComments,
            "all_*.csv",
            lambda data: data.replace(b",val,", b",x,"),
            "row 3.*not train",
        ),
        (CivilComments, "all_*.csv", lambda data: data.replace(b"muslim", b"x"), 'no column "musl'),
    ],
)
def test_a_damaged_file_is_named(wilds, tmp_path, dataset, file, damage, message):
    raw = shutil.copytree(wilds, tmp_path / "copy")
    [path] = raw.rglob(file)
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(UserError, match=message) as error:
        splits_of(dataset, raw)
    assert path.name in str(error.value)


def test_a_missing_dataset_is_not_downloaded_unasked(tmp_path):
    with pytest.raises(UserError, match=r"(?s)2.0 GB.*splits/user.csv.*data get amazon"):
        Amazon().fetch(tmp_path)


def test_a_name_alone_is_the_protocol_of_wilds():
    study = load_study(SPEC, ['search.name="none"', 'optimizers.0.name="adamw"'])
    cells = [cell.params() for cell in study.cells]
    amazon, civil = (
        params
        for params in cells
        if (params["optimizer"]["name"], params["algorithm"]["name"]) == ("adamw", "irm")
    )

    for params, expected in ((amazon, (512, 8, 3)), (civil, (300, 16, 5))):
        train = Train(**params["train"])
        assert (params["model"]["max_tokens"], train.batch_size, train.epochs) == expected
        assert (train.schedule, train.clip, train.eval_every) == ("linear", 1, "epoch")
        assert not train.balance
        adamw = {"lr": 1e-5, "weight_decay": 0.01, "decay_vectors": False}
        assert adamw.items() <= params["optimizer"].items()
        assert {"weight": 1, "anneal": 500}.items() <= params["algorithm"].items()


def test_irm_batches_are_two_users_of_four_reviews_or_one_group_of_16_comments(wilds):
    def batches(dataset) -> list[Rows]:
        rows = splits_of(dataset, wilds)["train"]
        sampler = Sampler(rows, Train(**dataset().protocol().train), balanced=True, seed=0)
        return [rows[sampler.draw(step)] for step in range(40)]

    for batch in batches(Amazon):
        assert np.unique(batch.columns["user"], return_counts=True)[1].tolist() == [4, 4]
    groups = set()
    for batch in batches(CivilComments):
        black = batch.columns["black,toxic"] | batch.columns["black,non-toxic"]
        [group] = set(zip(black, batch.targets, strict=True))
        groups.add(group)
        assert len(batch) == 16
    assert len(groups) == 4


def test_both_sets_learn_and_select_on_their_own_metric(wilds, tiny_bert, tmp_path):
    study = run_spec(
        tmp_path,
        SPEC.read_text(),
        'search.name="none"',
        'optimizers=[{name="adam", lr=1e-2}]',
        'algorithms=[{name="erm"}]',
        f"datasets.*.model.arch={tiny_bert}",
        "datasets.0.train.epochs=20",
        "seeds=[0]",
        data=wilds,
    )

    rows = query(
        study,
        """SELECT dataset, step, val_score, id_score, ood_score,
            max(value) FILTER (split = 'val' AND metric = 'accuracy') AS average,
            max(value) FILTER (split = 'val' AND metric SIMILAR TO '(worst|10th).*') AS val,
            max(value) FILTER (split = 'test' AND metric SIMILAR TO '(worst|10th).*') AS test
        FROM checkpoints JOIN trials USING (trial_id) JOIN metrics USING (trial_id, step)
        GROUP BY ALL""",
    )
    assert rows.groupby("dataset").size().tolist() == [20, 5]
    assert rows.val_score.tolist() == rows.val.tolist()
    assert rows.id_score.tolist() == rows.average.tolist()
    assert rows.ood_score.tolist() == rows.test.tolist()
    assert rows.groupby("dataset").ood_score.max().min() > 0.7


def test_an_empty_group_is_recorded_and_left_out_of_the_score(tiny_bert, tmp_path):
    miniatures.civilcomments(tmp_path, never="muslim")
    study = run_spec(
        tmp_path,
        f"""
        datasets = [{{ name = "civilcomments", model.arch = "{tiny_bert}", train.epochs = 3 }}]
        optimizers = [{{ name = "adam", lr = 1e-2 }}]
        algorithms = [{{ name = "erm" }}]
        search.name = "none"
        seeds = [0]
        """,
    )

    empty = query(study, "SELECT split FROM splits WHERE size = 0")
    assert empty.split.tolist() == ["test [group muslim,toxic]"]
    last = query(study, "SELECT metric, value FROM metrics WHERE split = 'test' AND step = 38")
    metrics = dict(zip(last.metric, last.value, strict=True))
    assert metrics["empty_groups"] == 1
    assert "accuracy/muslim,toxic" not in metrics
    assert metrics["worst_group_accuracy"] > 0.8


def test_the_bundled_spec_trains_a_real_bert_on_real_text_and_is_drawn(real_data, tmp_path):
    study = run_spec(
        tmp_path,
        SPEC.read_text(),
        "seeds=[0]",
        "search.trials=1",
        'optimizers=[{name="adam"}]',
        "datasets.*.model.arch=google/bert_uncased_L-2_H-128_A-2",
        "datasets.*.train.steps=10",
        "datasets.*.train.train_sample=32",
        data=real_data("wilds-sample"),
    )
    plot = tmp_path / "probit.svg"
    report = ["report", "--study", study, "--plot", "probit", "--out", plot]
    subprocess.run([sys.executable, "-m", "oodbench", *report], check=True)

    assert query(study, "SELECT status FROM trials").status.tolist() == ["done"] * 4
    assert "amazon" in plot.read_text()
    assert "civilcomments" in plot.read_text()
