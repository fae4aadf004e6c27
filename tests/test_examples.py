"""Every example in the README and docs/, on shortened studies."""

import contextlib
import itertools
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from harness import run_spec
from images.miniatures import write_folders, write_image, write_tiny_resnet
from reports.studies import cli
from text.miniatures import WORDS, save_model

from oodbench.cluster.description import read_cluster
from oodbench.spec import load_study
from oodbench.store import query

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = ["--set=search.trials=2", "--set=datasets.*.train.steps=3"]
SHORTER = {
    "quickstart.toml": ["--set=datasets.0.train.eval_every=1"],
    "visits.toml": ["--set=seeds=[0]", "--set=datasets.0.test=East"],
    "sem.toml": ['--set=algorithms=[{name="erm"}]', "--set=seeds=[0]"],
}
NEEDS_MORE = re.compile(r"data get|(?<!show )pacs|mnist|wilds|reiil|--cluster|--install-completion")
"""A command that needs a download, a cluster or the user's shell. So do the rest of its block."""
WINNERS = {
    "AutoTokenizer": 'inputs = "note"\nmodel.arch = "bert"',
    "Image.open": 'inputs = "photo"\nimage_size = 32\nmodel.arch = "resnet"',
    "read_csv": 'inputs = ["age", "bmi", "bp"]',
    "read_parquet": 'inputs = ["age", "bmi", "bp"]\n[[algorithms]]\nname = "eiil"',
}
"""The study that an example's `winner` folder comes from, by a word in the example."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def with_blocks(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def commands(block):
    """Yield the arguments of each `oodbench` command."""
    block = re.sub(r"\\\n| +[#>] .*", " ", block)  # continued lines, comments and redirections
    words = shlex.shlex(block, posix=True, punctuation_chars="\n&")
    words.whitespace, words.whitespace_split, words.commenters = " ", True, ""
    for _, command in itertools.groupby(words, lambda word: set(word) <= set("\n&")):
        program, *arguments = command
        if program == "oodbench":
            yield arguments


def shortened(arguments):
    if arguments[0] not in ("run", "plan"):
        return arguments
    return [*arguments, "--workers=0", *SHORT, *SHORTER.get(arguments[1], [])]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the pages speak of, and a quickstart study."""
    folder, rng = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    photos = sorted(write_folders(folder / "photos", ("street", "studio")).rglob("*.jpg"))
    write_image(folder / "photos/street/cat/001.jpg")
    x, site = rng.normal(size=(120, 20)), np.arange(120) % 3
    np.savez(folder / "hospitals.npz", x=x, y=x[:, 0] > 0, hospital=site)
    patients = pd.DataFrame(x[:, :3], columns=["age", "bmi", "bp"]).assign(
        outcome=(x[:, 0] > 0) * 1,
        hospital=np.array(["North", "South", "East"])[site],
        sex=rng.choice(["f", "m"], 120),
        note=rng.choice(WORDS, 120),
        photo=rng.choice(photos, 120),
    )
    patients.to_csv(folder / "patients.csv", index=False)
    visits = patients.drop(columns=["note", "photo"]).assign(outcome=(x[:, 0] + x[:, 1] > 0) * 1)
    visits.to_csv(folder / "visits.csv", index=False)
    visits[:5].to_csv(folder / "new.csv", index=False)
    rows = patients.rename(columns={"age": "a", "bmi": "b", "outcome": "y", "hospital": "site"})
    rows.to_csv(folder / "rows.csv", index=False)
    plugin, *_ = blocks(ROOT / "docs/write-a-method.md", "python")
    (folder / "risk_gap.py").write_text(plugin)
    (folder / "spec.toml").write_text(blocks(ROOT / "docs/spec.md", "toml")[0])
    shutil.copy(ROOT / "plugins/oodbench-template/example.toml", folder)
    quickstart = shutil.copy(ROOT / "benchmarks/quickstart.toml", folder)
    with contextlib.chdir(folder):
        cli(*shortened(["run", "quickstart.toml"]))
    Path(quickstart).unlink()
    return folder


@pytest.fixture
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    return Path.cwd()


@with_blocks("sh")
def test_commands_run(page, here, real_data):
    if page.stem == "from-domainbed":
        shutil.copytree(real_data("domainbed-sweep"), "sweeps/vlcs")
        shutil.copy(real_data("timm-imagenet-shifts.csv"), "timm.csv")
    if page.stem == "export":
        cli("init", "--from", "visits.csv")
        cli(*shortened(["run", "visits.toml"]))
    for block in blocks(page, "sh"):
        runnable = True
        for arguments in commands(block):
            runnable &= not NEEDS_MORE.search(" ".join(arguments))
            if runnable or arguments[0] == "init":
                result = cli(*shortened(arguments))
                assert result.exit_code == ("--strict" in arguments), (arguments, result.output)
                continue
            if arguments != ["--install-completion"]:  # an unknown option fails before --help
                assert cli(*arguments, "--help").exit_code == 0
            if arguments[0] == "run":
                pairs = itertools.pairwise(arguments)
                overrides = [value for option, value in pairs if option == "--set"]
                assert load_study(Path(arguments[1]), overrides).cells


@with_blocks("toml")
def test_specs_are_valid(page, here):
    dataset = {}
    for block in blocks(page, "toml"):
        table, path = tomllib.loads(block), here / "example.toml"
        if table.keys() & {"slurm", "scheduler"}:
            for name in ("ca.pem", "client.pem", "client.key"):
                Path(name).touch()
            path.write_text(block)
            assert read_cluster(path)
        elif "project" in table:
            assert list(table["project"]["entry-points"]) == ["oodbench"]
        else:
            # A few keys alone belong to the page's last dataset.
            spec = table if "datasets" in table else {"datasets": [dataset | table]}
            dataset = spec["datasets"][0]
            path.write_text(tomli_w.dumps(spec))
            assert load_study(path).cells


@with_blocks("python")
def test_python_runs(page, here):
    names = {"__name__": "example"}
    load = "".join(block for block in blocks(page, "python") if "export.load" in block)
    for block in blocks(page, "python"):
        if settings := next((text for word, text in WINNERS.items() if word in block), None):
            export_winner(here, settings)
            exec(load, names)
        elif block == load:
            continue
        exec(compile(block, page.name, "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()


def export_winner(here, settings):
    if "bert" in settings:
        save_model(here / "bert")
    if "resnet" in settings:
        write_tiny_resnet(here / "resnet")
    table = 'name = "table"\npath = "patients.csv"\ntarget = "outcome"\ndomain = "hospital"\n'
    spec = f'search.name = "none"\n[[datasets]]\n{table}test = "North"\ntrain.steps = 2\n{settings}'
    for folder in ("study", "winner"):
        shutil.rmtree(folder, ignore_errors=True)
    cli("export", "best", "--study", run_spec(here, spec), "--out", "winner")


def test_the_plugin_guides_classes_train_together(here):
    used = {"datasets": ["Hospitals"], "models": ["TanhNet"], "optimizers": ["Adagrad", "Clipped"]}
    objectives = ["Confusing", "MedianGradient", "Lookahead", "Jittered"]
    used["algorithms"] = ["RiskGap", "HardHalf", "FocalERM", *(f"By{name}" for name in objectives)]
    wrappers = [
        f"class By{name}(Algorithm):\n def fit(self, run, data):\n"
        f"  return run.train('final', data, Phase({name}(run.task)))"
        for name in objectives
    ]
    pages = (blocks(ROOT / f"docs/{name}.md", "python") for name in ("plugins", "write-a-method"))
    hooks = [
        f"oodbench_{kind} = hookimpl(lambda: {{name: __name__ + ':' + name for name in {names}}})"
        for kind, names in used.items()
    ]
    Path("guide.py").write_text("\n".join([*itertools.chain(*pages), *wrappers, *hooks]))
    spec = {kind: [{"name": name} for name in names] for kind, names in used.items()}
    spec["datasets"][0] |= {"model": spec.pop("models")[0], "train": {"steps": 100}}
    study = run_spec(here, tomli_w.dumps(spec), 'plugins=["guide.py"]', "search.name=none")

    best = "SELECT max(train_score) AS best FROM checkpoints JOIN trials USING (trial_id)"
    scores = query(study, f"{best} GROUP BY algorithm").best
    assert len(scores) == 7
    assert scores.min() > 0.75
