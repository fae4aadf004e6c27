import itertools
import json
from unittest.mock import Mock

import duckdb
import pytest
from reports.studies import build, cli, rows_of, trial

import oodbench
from oodbench.cli import main
from oodbench.util.errors import UserError

DOMAINBED = {
    "id": "ERM 98.0 ± 0.2 64.2 ± 0.8 74.1 ± 0.4 77.1 ± 0.2 78.3",
    "leave-one-out": "ERM 96.9 ± 1.0 64.4 ± 0.9 70.5 ± 0.5 76.7 ± 0.1 77.1",
    "oracle": "ERM 96.9 ± 1.0 65.9 ± 0.5 71.6 ± 1.3 76.9 ± 0.3 77.8",
}


def test_domainbeds_sweep_gives_domainbeds_table_under_its_three_rules(tmp_path, real_data):
    cli("import", "domainbed", real_data("domainbed-sweep"), "--out", tmp_path)

    for rule, row in DOMAINBED.items():
        text = cli("report", "--study", tmp_path, "--table", "domainbed", "--select", rule).stdout
        lines = [" ".join(line.split()) for line in text.splitlines()]
        assert "Algorithm C L S V Avg" in lines
        assert row in lines


@pytest.mark.parametrize(
    ("column", "fit"),
    [("top1_v2", (0.9635, -0.3229, 0.9919)), ("top1_sketch", (1.4134, -1.6844, 0.8159))],
)
def test_timms_table_gives_the_known_probit_fits(tmp_path, real_data, column, fit):
    path = real_data("timm-imagenet-shifts.csv")
    cli("import", "table", path, "--id", "top1_imagenet", "--ood", column, "--out", tmp_path)
    [row] = rows_of(tmp_path, "--table", "fits")

    assert tuple(round(row[key], 4) for key in ("slope", "intercept", "r2")) == fit


def write_run(sweep, name, val, ood, steps=(0, 100), done=True, tail="", hparams=(), **args):
    folder = sweep / name
    folder.mkdir(parents=True)
    args = {"dataset": "PACS", "algorithm": "ERM", "test_envs": [0], "steps": 101} | args
    record = {"args": args | {"output_dir": name}, "hparams": {"lr": 0.1, **dict(hparams)}}
    record |= {"env0_in_acc": ood, "env0_out_acc": 0.0, "env1_in_acc": 1.0, "env1_out_acc": val}
    record |= {"loss": float("nan"), "env1_out_ece": 0.25, "note": {"from": "a fork"}}
    lines = [json.dumps(record | {"step": step}) + "\n" for step in steps]
    (folder / "results.jsonl").write_text("".join(lines) + tail)
    if done:
        (folder / "done").touch()


def imported(tmp_path, *options):
    notes = cli("import", "domainbed", tmp_path / "sweep", "--out", tmp_path / "study", *options)
    return oodbench.load(tmp_path / "study"), notes.stderr


def test_an_unfinished_run_is_kept_but_selected_only_on_request(tmp_path):
    write_run(tmp_path / "sweep", "whole", 0.7, 0.5)
    write_run(tmp_path / "sweep", "cut", 0.9, 0.6, [0], False, '{"args": {"alg', hparams_seed=1)
    write_run(tmp_path / "sweep", "empty", 0, 0, [], False)
    study, notes = imported(tmp_path)

    assert study.trials().status.tolist() == ["done", "running"]
    assert study.table().ood_score.tolist() == [0.5]
    assert all(word in notes for word in ("line 2", "no records", "Unfinished runs: 1"))
    assert imported(tmp_path, "--include-unfinished")[0].table().ood_score.tolist() == [0.6]


def test_a_forks_optimizers_and_extra_metrics_are_kept(tmp_path):
    write_run(tmp_path / "sweep", "a", 0.7, 0.5, optimizer_name="momentum_sgd")
    write_run(tmp_path / "sweep", "b", 0.9, 0.6, hparams={"optimizer": "adam"})
    study, _ = imported(tmp_path)

    assert study.table().set_index("optimizer").ood_score.to_dict() == {
        "momentum_sgd": 0.5,
        "adam": 0.6,
    }
    assert study.table("compare")["first"][0] == "non-adaptive"
    assert study.sql("SELECT DISTINCT split FROM metrics WHERE metric = 'ece'").split[0] == "C/out"


def test_different_experiments_in_one_folder_are_not_pooled_and_copies_count_once(tmp_path):
    for name, smooth in (("a", True), ("b", False), ("copy-of-b", False)):
        write_run(tmp_path / "sweep", name, 0.7, 0.5, smoothing=smooth)
    study, notes = imported(tmp_path)

    assert study.table().variant.tolist() == ["smoothing=True", "smoothing=False"]
    assert study.table().trials.tolist() == [1, 1]
    assert "repeats another run" in notes


def test_a_restarted_run_counts_from_its_last_start(tmp_path):
    write_run(tmp_path / "sweep", "a", 0.7, 0.5, steps=[0, 50, 0, 100])

    assert imported(tmp_path)[0].sql("FROM checkpoints ORDER BY step").step.tolist() == [0, 100]


def test_a_missing_domain_voids_the_average_and_datasets_are_averaged_within_seeds(tmp_path):
    trials = [
        trial(0.9, ood, dataset=dataset, test_domain=domain, seed=seed)
        for dataset in "xy"
        for domain, seed, ood in (("a", 0, 0.2), ("b", 0, 0.6), ("a", 1, 0.4), ("b", 1, 0.8))
    ]
    trials.append(trial(0.9, 0.3, dataset="x", test_domain="a", algorithm="irm"))
    text = cli("report", "--study", build(tmp_path, trials), "--table", "domainbed").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]

    assert "irm 30.0 – –" in lines
    assert "erm 50.0 ± 7.1 50.0 ± 7.1 50.0" in lines


def table(tmp_path, text, *options):
    (tmp_path / "runs.csv").write_text(text)
    arguments = ["--id", "id", "--ood", "ood", "--out", tmp_path / "study", *options]
    cli("import", "table", tmp_path / "runs.csv", *arguments)
    return oodbench.load(tmp_path / "study")


@pytest.mark.parametrize(
    "text",
    [
        "id,ood\n0.905,0.5\n",
        "id,ood\n90.5,50\n",
        "ID;OOD\n90,500;50\n",
        "id,ood\n90.5%,0.5\n99%,\n",
    ],
)
def test_fractions_and_percent_give_the_same_study(tmp_path, text):
    [row] = table(tmp_path, text).table().itertuples()

    assert (row.id_score, row.ood_score) == pytest.approx((0.905, 0.5))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,ood\n90,0.5\n", "Put both on one scale"),
        ("id,ood\n90,50\n120,60\n", 'row 3, column "id": "120" is not an accuracy'),
        ("id,ood\n0.9,0.5\n0.8,0.4\n85,45\n", 'row 4, column "id": "85" is above 1'),
        ("id,ood,seed\n0.9,0.5,1.5\n", '"1.5" is not a whole number'),
    ],
)
def test_a_doubtful_table_is_refused_and_leaves_no_study(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        table(tmp_path, text)
    assert not (tmp_path / "study").exists()


def test_rows_can_be_checkpoints_of_errors_under_several_optimizers(tmp_path):
    text = "run,epoch,Optimizer,lr,id,ood\na,1,SGD,0.1,5,9\na,2,sgd,0.1,7,8\nb,1,Adam,0.2,6,120\n"
    study = table(tmp_path, text, "--trial", "run", "--step", "epoch", "--scale", "error")

    assert study.table().set_index("optimizer").ood_score.to_dict() == {"SGD": 9, "Adam": 120}
    assert study.trials()["table.lr"].tolist() == [0.1, 0.2]


def test_an_import_never_replaces_another_study(tmp_path):
    build(tmp_path / "study", [trial(0.9, 0.3)])

    with pytest.raises(UserError, match="already holds another study"):
        table(tmp_path, "id,ood\n0.9,0.5\n")
    assert rows_of(tmp_path / "study")[0]["ood_score"] == 0.3


def one_log(tmp_path, *attempts, interleaved=False):
    """Import a folder in which several runs, each (steps, OOD accuracy, rate), were started."""
    logs = []
    for i, (steps, ood, lr) in enumerate(attempts):
        write_run(tmp_path / str(i), "a", ood, ood, steps, hparams={"lr": lr})
        logs.append((tmp_path / f"{i}/a/results.jsonl").read_text().splitlines(keepends=True))
    lines = itertools.chain(*(zip(*logs, strict=True) if interleaved else logs))
    write_run(tmp_path / "sweep", "a", 0, 0, [], tail="".join(lines))
    return imported(tmp_path)[0]


@pytest.mark.parametrize("aborted", [[0], [0, 50]])
def test_a_finished_run_outlives_an_aborted_restart(tmp_path, aborted):
    study = one_log(tmp_path, ([0, 50, 100], 0.8, 0.1), (aborted, 0.12, 0.1))

    assert study.sql("FROM checkpoints").ood_score.tolist() == [0.8] * 3


@pytest.mark.parametrize("interleaved", [False, True])
def test_runs_that_share_a_log_are_a_trial_each(tmp_path, interleaved):
    attempts = [([0, 100], ood, lr) for ood, lr in ((0.8, 0.1), (0.7, 0.2), (0.6, 0.3))]
    study = one_log(tmp_path, *attempts, interleaved=interleaved)

    assert study.trials()["optimizer.lr"].tolist() == [0.1, 0.2, 0.3]
    assert study.table().ood_score.tolist() == [0.8]


def test_a_folders_marker_does_not_finish_another_run_that_stopped_there(tmp_path):
    study = one_log(tmp_path, ([0, 100], 0.8, 0.1), ([0], 0.9, 0.2))

    assert study.trials().status.tolist() == ["done", "running"]


def test_numbers_that_a_fork_logged_as_text_are_numbers(tmp_path):
    write_run(tmp_path / "sweep", "a", "0.7", "0.5")

    assert imported(tmp_path)[0].table().ood_score.tolist() == [0.5]


def test_a_run_with_other_results_is_no_copy(tmp_path):
    for name, ood in (("a", 0.5), ("b", 0.6)):
        write_run(tmp_path / "sweep", name, 0.7, ood)
    study, _ = imported(tmp_path)

    assert study.table().trials.tolist() == [2]
    assert "other results" in study.sql("FROM notes").message[0]


def test_two_spellings_of_an_optimizer_are_never_two_contenders(tmp_path):
    with pytest.raises(UserError, match=r'row 4, column "optimizer": "adam\." looks like "adam"'):
        table(tmp_path, "optimizer,id,ood\nadam,0.9,0.5\nadam,0.8,0.4\nadam.,0.7,0.3\n")
    for seed, name in enumerate(["adam", "Adam."]):
        write_run(tmp_path / "sweep", name, 0.7, 0.5, optimizer=name, trial_seed=seed)

    assert imported(tmp_path)[0].table().seeds.tolist() == [2]


def test_an_import_types_its_grid_and_says_how_to_read_its_metrics(tmp_path):
    for width in (8, 16):
        write_run(tmp_path / "sweep", str(width), 0.7, 0.5, width=width)
    study, _ = imported(tmp_path)

    assert set(study.sql("FROM cells").grid) == {'{"width": 8}', '{"width": 16}'}
    directions = study.sql("SELECT DISTINCT metric, higher_is_better FROM measures").to_numpy()
    assert dict(directions) == {"accuracy": True, "ece": False}


def test_running_out_of_memory_ends_in_a_message_and_leaves_no_study(tmp_path, monkeypatch):
    table, out = tmp_path / "scores.csv", tmp_path / "study"
    table.write_text("val,test\n0.9,0.8\n")
    arguments = ["import", "table", table, "--id=val", "--ood=test", "--out", out]
    monkeypatch.setattr("sys.argv", ["oodbench", *map(str, arguments)])
    monkeypatch.setattr("oodbench.cli.gc", Mock(get_threshold=tuple))
    for error in (MemoryError, duckdb.OutOfMemoryException):
        monkeypatch.setattr("oodbench.importers.saving.insert", Mock(side_effect=error))

        with pytest.raises(SystemExit, match="error: There is not enough memory"):
            main()

        assert not out.exists()
