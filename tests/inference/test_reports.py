"""The plots and the table of Mishra and Liu."""

import statistics
from xml.etree import ElementTree

import pytest
from harness import run_spec
from reports.studies import cli

import oodbench
from oodbench.report.view import NothingToShowError
from oodbench.store import query, writing

ODD = r"$\x$<b>"


@pytest.fixture(scope="module")
def images(raw, tmp_path_factory):
    spec = f"""
    seeds = [0, 1]
    search = {{ name = "none" }}
    optimizers = [{{ name = "adam", lr = 0.02 }}]
    algorithms = [
        {{ name = "irm" }},
        {{ name = "eiil" }},
        {{ name = "reiil", rounds = {{ grid = [1, 2] }} }},
    ]
    [[datasets]]
    name = "cbmnist"
    label = '{ODD}'
    variant = "III"
    grouping = {{ grid = ["A", "B"] }}
    resolution = 8
    model = {{ width = 16 }}
    train = {{ steps = 20 }}
    """
    return oodbench.load(run_spec(tmp_path_factory.mktemp("images"), spec, data=raw))


@pytest.fixture(scope="module")
def sems(tmp_path_factory):
    spec = """
    seeds = [0, 1]
    search = { name = "none" }
    [[datasets]]
    name = "sem"
    variant = { grid = ["FOU", "FOS", "EIIL"] }
    train = { steps = 2 }
    """
    folder = run_spec(tmp_path_factory.mktemp("sems"), spec)
    with writing(folder) as connection:
        connection.execute(
            """UPDATE metrics SET value = 9.75 + seed / 2 FROM trials
            WHERE metrics.trial_id = trials.trial_id AND split = 'validation'"""
        )
    return oodbench.load(folder)


def test_methods_shows_each_algorithms_last_step_in_a_panel_per_dataset(images):
    last = query(
        images.folder,
        """SELECT ood_score FROM checkpoints JOIN trials USING (trial_id)
        WHERE step = 19 AND algorithm = 'eiil' AND variant = 'dataset.grouping=A'""",
    ).ood_score
    first, _ = images.figure("methods").axes
    names = [label.get_text() for label in first.get_xticklabels()]
    data = images.plot_data("methods", algorithm=["eiil", "irm"]).query("algorithm == 'eiil'")

    assert names == ["irm", "eiil", "reiil (rounds=1)", "reiil (rounds=2)"]
    assert first.patches[1].get_height() == pytest.approx(last.mean())
    assert data.ood_std.iloc[0] == pytest.approx(statistics.stdev(last))


def test_dynamics_has_every_round_and_draws_shared_rounds_once(images):
    data = images.plot_data("ei-dynamics")
    legend = images.figure("ei-dynamics").legends[0]

    assert len(data) == 2 * 2 * (1 + 2 + 3)
    assert (data.minority_share == data.minority_size / 1000).all()
    assert [text.get_text() for text in legend.texts] == ["reiil (rounds=2)"]


def test_regrouping_shows_that_b_holds_the_shuffled_images_of_both_environments(images):
    data = images.plot_data("regrouping", algorithm="irm").set_index(["grouping", "seed"])
    a, b = data.loc["A", 0], data.loc["B", 0]

    assert b["env1/shuffled"] == a["env0/shuffled"] + a["env1/shuffled"] > 0
    assert b["env0/shuffled"] == b["env1/typical"] == 0
    assert b["env0/typical"] + b["env1/shuffled"] == 1000


@pytest.mark.parametrize("name", ["methods", "ei-dynamics", "regrouping"])
def test_a_plot_keeps_names_as_text_and_says_what_another_study_lacks(images, sems, tmp_path, name):
    cli("report", "--study", images.folder, "--plot", name, "--out", tmp_path / "plot.svg")

    assert ODD in " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    with pytest.raises(NothingToShowError, match="needs"):
        sems.figure(name)


def test_the_sem_table_marks_what_lies_beyond_two_published_deviations(sems):
    rows = sems.table("sem").query("measure == 'validation MSE'").set_index("sem")

    # 10.0 against the published 9.50 (0.26) and 9.29 (0.23). EIIL's model has no figure.
    assert rows["mean"].tolist() == [10, 10, 10]
    assert pytest.approx(0.5 / 2**0.5) == rows["std"].FOU
    assert rows.outside.to_dict() == {"FOU": False, "FOS": True, "EIIL": False}
    assert set(rows.unlike) == {"train.steps"}
