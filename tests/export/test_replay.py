"""What `export` writes is the model that was scored, or else it writes none."""

import json
import tomllib

import pandas as pd
import pytest
import safetensors.torch
import torch
from export.clinics import study_of
from harness import run_spec
from reports.studies import cli

from oodbench.builtin.datasets.sem import SEM
from oodbench.plugin import registry
from oodbench.store import query
from oodbench.store.database import writing
from oodbench.util.errors import UserError


def export(folder, options):
    return cli("export", "best", *options, "--out", folder / "out")


def written(folder):
    return sorted(path.name for path in (folder / "out").iterdir())


@pytest.mark.parametrize(
    "override", ['datasets.0.model.network="Reversed"', 'algorithms.0.name="reversing"']
)
def test_a_subclasss_forward_is_what_is_exported(tmp_path, override):
    options = study_of(tmp_path, override)
    export(tmp_path, options)

    legend = json.loads((tmp_path / "out/model.json").read_text())
    stored = query(options[1], 'FROM predictions ORDER BY "row"')
    rows = pd.read_csv(tmp_path / "rows.csv").iloc[stored.row]
    rows["ward"] = rows.ward.map(legend["cells"]["ward"]["categories"].index)
    x = torch.tensor(rows[legend["columns"]].to_numpy("float32"))
    predictions = torch.export.load(tmp_path / "out/model.pt2").module()(x).argmax(1)
    assert predictions.tolist() == stored.prediction.tolist()
    assert stored.score.mean() > 0.6


@pytest.mark.parametrize(
    "override",
    [
        'datasets.0.model.network="Centred"',
        'algorithms.0.name="borrowing"',
        'datasets.0.train.precision="bf16"',
    ],
)
def test_a_sound_trial_replays_however_it_was_evaluated(tmp_path, override):
    assert "validation rows: accuracy" in export(tmp_path, study_of(tmp_path, override)).stderr


def test_a_dataset_without_validation_rows_replays_its_test(tmp_path, monkeypatch):
    monkeypatch.setattr(
        SEM, "prepare", lambda *a, own=SEM.prepare: (s for s in own(*a) if s.role != "val")
    )
    spec = 'search.name = "none"\n[[datasets]]\nname = "sem"\ntrain.steps = 3'
    [trial] = query(study := run_spec(tmp_path, spec), "FROM trials").trial_id

    assert "test rows: mse" in cli("export", trial, "--study", study).stderr


def test_the_rerun_spec_keeps_unlabeled(tmp_path):
    export(tmp_path, study_of(tmp_path, "datasets.0.unlabeled=true"))

    assert tomllib.loads((tmp_path / "out/spec.toml").read_text())["datasets"][0]["unlabeled"]


def test_a_program_that_differs_is_not_left_behind(tmp_path):
    with pytest.raises(UserError, match="not the model that was scored"):
        export(tmp_path, study_of(tmp_path, 'datasets.0.model.network="TracesOtherwise"'))
    assert written(tmp_path) == ["spec.toml"]


def test_a_network_that_cannot_be_traced_is_an_error_and_keeps_its_weights(tmp_path):
    with pytest.raises(UserError, match="cannot be traced"):
        export(tmp_path, study_of(tmp_path, 'datasets.0.model.network="Branching"'))
    assert written(tmp_path) == ["spec.toml", "weights.safetensors"]


def test_an_algorithms_file_is_needed_only_if_it_changed_the_network(tmp_path):
    options = study_of(tmp_path, 'algorithms.0.name="reversing"', 'datasets.0.model="linear"')
    registry.catalogue.cache_clear()

    with pytest.raises(UserError, match=r"(?s)not the model that was scored.*add --plugin"):
        export(tmp_path, options[:2])


def test_a_built_in_is_not_taken_for_a_files_algorithm_of_the_same_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from oodbench.api import *\n"
        "class Mine(Algorithm):\n"
        "    unusual: int = 1\n"
        "    def fit(self, run, data):\n"
        "        return run.train('final', data, Phase(Risk(run.task)))\n"
        "oodbench_algorithms = hookimpl(lambda: {'dann': __name__ + ':Mine'})\n"
    )
    spec = 'plugins = ["mine.py"]\nsearch.name = "none"\nalgorithms = [{ name = "dann" }]\n'
    study = run_spec(tmp_path, spec + 'datasets = [{ name = "rotated-digits", train.steps = 3 }]')
    registry.catalogue.cache_clear()

    export(tmp_path, ["--study", study])

    assert "model.pt2" in written(tmp_path)


def test_an_edited_plugin_is_refused(tmp_path):
    options = study_of(tmp_path)
    (file := tmp_path / "mine.py").write_text(file.read_text().replace("ReLU", "Tanh"))
    registry.catalogue.cache_clear()

    with pytest.raises(UserError, match=r"mine\.py has been edited"):
        export(tmp_path, options)
    assert written(tmp_path) == ["spec.toml"]


@pytest.mark.parametrize("digest", [True, False], ids=["with a digest", "as in format 1"])
@pytest.mark.parametrize("damage", ["cut", "scaled"])
def test_damaged_weights_are_refused(tmp_path, digest, damage):
    options = study_of(tmp_path)
    [file] = options[1].rglob("weights.safetensors")
    if not digest:
        with writing(options[1]) as connection:
            connection.execute("UPDATE trials SET weights_digest = NULL")
    # Scaled logits give the same accuracy, and another loss.
    weights = {
        k: v * (1.02 if "head" in k else 1) for k, v in safetensors.torch.load_file(file).items()
    }
    content = safetensors.torch.save(weights)
    file.write_bytes(content[:-9] if damage == "cut" else content)

    with pytest.raises(UserError, match="damaged" if digest or damage == "cut" else "its loss is"):
        export(tmp_path, options)
    assert written(tmp_path) == ["spec.toml"]
