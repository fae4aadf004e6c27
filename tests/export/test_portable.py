"""An exported model, given raw files as a user would give them, scores what the study stored."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from harness import run_spec
from images.miniatures import write_folders, write_tiny_resnet
from PIL import Image
from reports.studies import build, cli, trial
from text.miniatures import WORDS, save_model
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor

from oodbench.engine.workload import forget_workloads
from oodbench.plugin import registry
from oodbench.store import query
from oodbench.util.errors import UserError

TABLE = """
search = { name = "random", trials = 2 }
[[datasets]]
name = "table"
path = "rows.csv"
target = "y"
split = "part"
train = { steps = 4, eval_every = 2, batch_size = 8 }
"""


def exported(tmp_path, spec, metric="loss"):
    """Return the best trial's program, its legend, and its stored metric on the test rows."""
    study, out = run_spec(tmp_path, spec), tmp_path / "export"
    result = cli("export", "best", "--study", study, "--out", out, "--data", tmp_path)
    assert "as recorded" in result.stderr
    stored = query(
        study,
        """SELECT value FROM metrics JOIN checkpoints USING (trial_id, step)
        JOIN trials USING (trial_id) WHERE split = 'test' AND metric = ?
        ORDER BY val_score DESC, number DESC, step LIMIT 1""",
        [metric],
    )
    legend = json.loads((out / "model.json").read_text())
    return torch.export.load(out / "model.pt2").module(), legend, stored.value[0]


def write_rows(tmp_path, **columns):
    rows = pd.DataFrame(columns)
    rows["part"] = np.resize(["train", "val", "test"], len(rows))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    return rows[rows.part == "test"]


def cross_entropy(logits, names, legend):
    return F.cross_entropy(logits, torch.tensor(list(map(legend["classes"].index, names)))).item()


def test_a_regression_takes_raw_numbers_and_answers_in_the_targets_units(tmp_path):
    a, b = np.random.default_rng(0).normal([[500], [0]], [[90], [0.01]], (2, 60))
    test = write_rows(tmp_path, a=a, b=b, y=3 * a + 1000)
    spec = TABLE.replace('"random", trials = 2', '"none"').replace("steps = 4", "steps = 1")
    model, legend, stored = exported(tmp_path, spec + 'inputs = ["b", "a"]', "mse")

    x = torch.tensor(test[legend["columns"]].to_numpy().tolist())
    assert ((model(x)[:, 0].numpy() - test.y) ** 2).mean() == pytest.approx(stored, rel=1e-4)
    assert model(x[:1]).shape == (1, 1)


@pytest.mark.parametrize("settings", ["", "frozen = true, hidden = 4,", 'batch_norm = "folded",'])
def test_an_image_model_takes_what_torchvision_makes_of_a_file(tmp_path, settings):
    write_tiny_resnet(tmp_path / "tiny")
    files = sorted(write_folders(tmp_path / "photos").rglob("*.jpg"))
    test = write_rows(tmp_path, file=files, y=[file.parent.name for file in files])
    spec = TABLE + f'inputs = "file"\nimage_size = 32\nmodel = {{ {settings} arch = "tiny" }}'
    model, legend, stored = exported(tmp_path, spec)

    prepare = Compose([Resize(legend["resize"]), CenterCrop(legend["shape"][1:]), ToTensor()])
    x = torch.stack([prepare(Image.open(file)) for file in test.file])
    assert cross_entropy(model(x), test.y, legend) == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "frozen"), [("bert", "false"), ("bert", "true"), ("gpt2", "false")]
)
def test_a_text_model_takes_what_its_saved_tokenizer_gives(tmp_path, kind, frozen):
    from transformers import AutoTokenizer

    save_model(tmp_path / "tiny", kind)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(1, 30))) for _ in range(30)]
    test = write_rows(tmp_path, text=texts, y=np.resize(["yes", "no"], 30))
    spec = (
        TABLE + f'inputs = "text"\nmodel = {{ arch = "tiny", max_tokens = 12, frozen = {frozen} }}'
    )
    model, legend, stored = exported(tmp_path, spec)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export/tokenizer")
    x = tokenizer(test.text.tolist(), padding=True, truncation=True, return_tensors="pt")
    logits = model(x.input_ids, x.attention_mask)
    assert cross_entropy(logits, test.y, legend) == pytest.approx(stored, rel=1e-4)
    assert model(x.input_ids[:1, :3], x.attention_mask[:1, :3]).shape == (1, 2)


def test_changed_data_costs_the_program_and_not_the_weights(tmp_path):
    write_rows(tmp_path, a=np.arange(30.0), y=np.resize(["x", "z"], 30))
    study = run_spec(tmp_path, TABLE + 'inputs = ["a"]')
    write_rows(tmp_path, a=np.arange(30.0), y=np.resize(["z", "x"], 30))
    forget_workloads()  # as in a new process
    with pytest.raises(UserError, match="data has changed"):
        cli("export", "best", "--study", study, "--out", tmp_path / "out")

    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "spec.toml",
        "weights.safetensors",
    }


def test_a_studys_plugin_file_is_run_only_when_it_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from oodbench import hookimpl\n"
        "from oodbench.builtin.models.small import Linear\n"
        "class Mine(Linear): pass\n"
        "oodbench_models = hookimpl(lambda: {'mine': f'{__name__}:Mine'})\n"
    )
    spec = 'plugins = ["mine.py"]\nsearch.name = "none"\n[[datasets]]\nname = "rotated-digits"\n'
    study = run_spec(tmp_path, spec + 'model = "mine"\ntrain.steps = 2')
    registry.catalogue.cache_clear()

    with pytest.raises(UserError, match=f"add --plugin {tmp_path}/mine.py"):
        cli("export", "best", "--study", study)
    result = cli("export", "best", "--study", study, "--plugin", tmp_path / "mine.py")
    assert "model.pt2" in result.stdout


def test_the_best_trial_is_by_validation_and_within_one_held_out_domain(tmp_path):
    trials = [trial(0.8, 0.9), trial(0.9, 0.1, optimizer="sgd"), trial(0.99, 0.5, test_domain="b")]
    study = build(tmp_path, trials)

    with pytest.raises(UserError, match="one --test-domain"):
        cli("export", "best", "--study", study)
    domain = query(study, "FROM trials WHERE trial_id = 't0'").test_domain[0]
    with pytest.raises(UserError, match=r"export/t1/spec\.toml"):  # these trials have no weights
        cli("export", "best", "--study", study, "--test-domain", domain)


def test_a_project_that_has_moved_still_exports(tmp_path):
    (old := tmp_path / "old").mkdir()
    write_rows(old, a=np.arange(30.0), y=np.resize(["x", "z"], 30))
    run_spec(old, TABLE + 'inputs = ["a"]')
    new = old.rename(tmp_path / "new")

    result = cli("export", "best", "--study", new / "study", "--moved", f"{old}={new}")

    assert "model.pt2" in result.stdout
    assert str(new / "rows.csv") in next(new.glob("study/export/*/spec.toml")).read_text()
