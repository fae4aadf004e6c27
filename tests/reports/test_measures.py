"""What is shown beside a score, and in place of it."""

import json

import numpy as np
import pytest
from reports.studies import add, build, cli, rows_of, sound_trials, trial

from oodbench.util.errors import UserError

CELL = "digits/c/mlp/erm/adam/"


def text(study, *options):
    return cli("report", "--study", study, *options).stdout


def measure(metric, higher_is_better, unit):
    return {"cell_id": CELL, "metric": metric, "higher_is_better": higher_is_better, "unit": unit}


def test_validation_may_be_better_lower_while_the_ood_score_is_better_higher(tmp_path):
    build(tmp_path, [trial([2.5, 1.5], [0.9, 0.6])], val_metric="loss", id_metric="loss")
    [row] = rows_of(add(tmp_path, "measures", measure("loss", False, "nats")))

    assert (row["id_score"], row["ood_score"], row["regret"]) == (1.5, 0.6, pytest.approx(0.3))
    assert "1.500  60.0" in text(tmp_path, "--table", "best")


def test_a_score_that_is_better_higher_need_not_be_a_percentage(tmp_path):
    build(tmp_path, [trial(12.5, 11.5)], **{f"{s}_metric": "psnr" for s in ("val", "id", "ood")})
    add(tmp_path, "measures", measure("psnr", True, "dB"))

    assert "12.50  11.50" in text(tmp_path, "--table", "best")
    with pytest.raises(UserError, match="needs accuracies"):
        text(tmp_path, "--table", "fits")


@pytest.mark.parametrize("pool", [None, "all test"])
def test_another_metric_is_read_at_the_checkpoint_that_the_score_selected(tmp_path, pool):
    values = {(pool or "c/in", "ece"): [0.3, 0.1], ("a/out", "ece"): [0.2, 0.05]}
    named = pool and json.dumps({"id": ["a/out"], "ood": [pool], "pooled": ["ood"]})
    build(tmp_path, [trial([0.9, 0.8], [0.5, 0.6], metrics=values)], score_splits=named)
    [row] = rows_of(add(tmp_path, "measures", measure("ece", False, "share")), "--metric", "ece")

    assert (row["id_score"], row["ood_score"], row["higher_is_better"]) == (0.2, 0.3, False)
    with pytest.raises(UserError, match='Did you mean "ece"'):
        rows_of(tmp_path, "--metric", "eces")


def test_the_id_score_comes_from_the_half_that_did_not_select(tmp_path):
    def halves(a, b):
        scores = {f"{s}_score_{h}": [v] for s in ("val", "id") for h, v in (("a", a), ("b", b))}
        return trial((a + b) / 2, 0.5, scores=scores)

    [row] = rows_of(build(tmp_path, [halves(0.9, 0.6), halves(0.5, 0.8)]))

    assert row["id_score"] == pytest.approx((0.6 + 0.5) / 2)  # selection maximised 0.75


def test_only_domainbeds_table_of_an_import_selects_before_the_penalty(tmp_path):
    trials = [trial([0.9, 0.7, 0.6], [0.1, 0.4, 0.5], penalty_from=20)]
    own, imported = build(tmp_path / "a", trials), tmp_path / "b"
    build(imported, trials, facts={"imported_from": "logs"})

    assert rows_of(imported)[0]["ood_score"] == 0.4
    assert rows_of(own, "--table", "domainbed")[0]["ood_score"] == 0.4
    assert rows_of(imported, "--table", "domainbed")[0]["ood_score"] == 0.1


def test_an_unseen_class_is_named_beside_the_score_and_raises_no_alarm(tmp_path):
    build(tmp_path, [trial(0.9, 0.5, top_share=1.0)])
    note = {"cell_id": CELL, "kind": "unseen-classes", "message": "Training lacks owl."}
    add(tmp_path, "notes", note, {"cell_id": None, "kind": "left-out", "message": "No coral."})

    for name in ("ranking", "best", "notes"):
        shown = text(tmp_path, "--table", name)
        assert "Training lacks owl." in shown
        assert "No coral." in shown
        assert "predicts one class" not in shown


def test_a_tiny_split_is_named_beside_the_score_and_raises_no_alarm(tmp_path):
    shown = text(build(tmp_path, [trial(0.9, 0.5, top_share=1.0)], size=4), "--table", "best")

    assert "c/in has only 4 rows" in shown
    assert "predicts one class" not in shown


def test_the_winners_classes_and_groups_are_shown_by_name(tmp_path):
    rows = {"target": np.array([0.0, 0, 0, 1]), "prediction": np.array([0.0, 1, 1, 1])}
    rows["score"] = (rows["target"] == rows["prediction"]).astype(float)
    values = {("c/in", "accuracy"): [0.5], ("c/in", "accuracy/on land"): [0.25]}
    trials = [trial(0.9, 0.5, predictions=rows, metrics=values)]
    trials += [trial(0.9, 0.4, optimizer="sgd", predictions=rows, metrics=values)]
    build(tmp_path, trials, class_names=json.dumps(["cat", "dog"]))
    cat, dog = rows_of(tmp_path, "--table", "classes")

    assert (cat["optimizer"], cat["class"], cat["taken_for"]) == ("adam", "cat", "dog")
    assert (cat["recall"], cat["precision"]) == pytest.approx((1 / 3, 1))
    assert (dog["recall"], dog["precision"]) == pytest.approx((1, 1 / 3))
    assert [(row["group"], row["score"]) for row in rows_of(tmp_path, "--table", "groups")] == [
        ("(all)", 0.5),
        ("on land", 0.25),
    ]


def test_a_plugin_file_adds_a_table(tmp_path):
    (tmp_path / "steps.py").write_text(
        "from oodbench.api import hookimpl\n"
        "from oodbench.api.reports import labelled\n"
        "def steps(view):\n"
        "    rows = view.winners[['optimizer', 'seed', 'step']]\n"
        "    return labelled(view, 'Steps', rows, {'step': rows.step}, view.notes())\n"
        "@hookimpl\n"
        "def oodbench_tables():\n"
        "    return {'chosen-steps': f'{__name__}:steps'}\n"
    )
    study = build(tmp_path / "study", sound_trials(seeds=1))
    rows = rows_of(study, "--plugin", tmp_path / "steps.py", "--table", "chosen-steps")

    assert [row["step"] for row in rows] == [20, 20]
