"""Each image dataset, from a miniature of its real layout."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import run_spec, write_spec
from images import miniatures
from images.miniatures import BENCHMARKS, write_benchmark, write_folders, write_image
from PIL import Image
from typer.testing import CliRunner

from oodbench.api import UserError
from oodbench.cli import app
from oodbench.plugin import registry
from oodbench.spec import load_study
from oodbench.store import query
from oodbench.study.preparing import Preparer

SPECS = Path(__file__).parents[2] / "benchmarks"
SPEC = """
search = {{ name = "none" }}
optimizers = [{{ name = "adam", lr = 0.01 }}]
[[datasets]]
name = "{name}"
image_size = 8
model = "linear"
train = {{ steps = 20, batch_size = 12, eval_every = 19 }}
"""


def dataset(name, **settings):
    return registry.build("dataset", {"name": name, "image_size": 8, **settings})


def prepare(name, raw, seed=0, **settings):
    return {split.name: split.rows for split in dataset(name, **settings).prepare(raw, seed)}


def listed(rows):
    return list(zip(rows.columns["name"], rows.targets.tolist(), strict=True))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def last_scores(study):
    return query(study, "SELECT * FROM checkpoints ORDER BY step DESC").iloc[0]


# Both from DomainBed's own `PACS`, `split_dataset` and `seed_hash`: `out`, then `in`.
@pytest.mark.parametrize(
    ("seed", "domain", "expected"),
    [
        (
            0,
            "art_painting",
            "cat/2.jpg dog/10.jpg dog/a-b/1.jpg cat/1.jpeg dog/9.jpg dog/B.JPG Zebra/1.jpg "
            "dog/a/z/1.jpg dog/a.png dog/a/1.jpg",
        ),
        (
            2,
            "sketch",
            "dog/10.jpg Zebra/1.jpg dog/B.JPG cat/2.jpg dog/a-b/1.jpg dog/a/z/1.jpg dog/a.png "
            "dog/9.jpg dog/a/1.jpg cat/1.jpeg",
        ),
    ],
)
def test_awkward_file_names_are_split_as_domainbed_does(tmp_path, seed, domain, expected):
    for folder in BENCHMARKS["pacs"][1]:
        for name in expected.split():
            write_image(tmp_path / "PACS" / folder / name)
    classes = {"Zebra": 0, "cat": 1, "dog": 2}
    theirs = [(f"{domain}/{name}", classes[name.split("/")[0]]) for name in expected.split()]

    splits = prepare("pacs", tmp_path, seed)

    assert listed(splits[f"{domain}/out"]) == theirs[:2]
    assert listed(splits[f"{domain}/in"]) == theirs[2:]


@pytest.mark.parametrize(
    ("folder", "hashes"),
    [
        ("pacs-sample/PACS", ["1f073c8666d2", "1e0f9fdf6094", "1398ec4153c0"]),
        ("PACS", ["28e40094997f", "c25f908084c4", "6cdb014869a5"]),
    ],
)
def test_real_pacs_is_split_index_for_index_as_domainbed_does(real_data, folder, hashes):
    for seed, expected in enumerate(hashes):
        splits = prepare("pacs", real_data(folder).parent, seed)
        text = "\n".join(f"{name} {y}" for rows in splits.values() for name, y in listed(rows))

        assert hashlib.md5(text.encode()).hexdigest()[:12] == expected


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_domainbed_set_trains_and_reports_and_its_sizes_are_recorded(tmp_path, name):
    write_benchmark(tmp_path, name)

    study = run_spec(tmp_path, SPEC.format(name=name))

    assert last_scores(study).ood_score == 1
    [test] = query(study, "SELECT * FROM splits WHERE role = 'test'").itertuples()
    assert (test.split, test.size) == (f"{BENCHMARKS[name][1][0]}/in", 8)
    assert test.published > 1000
    assert "100.0" in command("report", "--study", study)


def test_office_home_is_the_same_under_a_mirrors_folder_name(tmp_path):
    root = write_benchmark(tmp_path, "office-home")
    before = prepare("office-home", tmp_path)["Real World/in"]
    (root / "Real World").rename(root / "Real_World")

    after = prepare("office-home", tmp_path)["Real World/in"]

    assert after.index.tolist() == before.index.tolist()


def test_a_domain_that_lacks_a_class_keeps_the_others_numbers(tmp_path):
    write_folders(tmp_path, classes=["ant", "bee", "cat"])
    shutil.rmtree(tmp_path / "b" / "ant")

    for rows in prepare("image-folder", tmp_path, path=tmp_path).values():
        assert all(["ant", "bee", "cat"][y] == name.split("/")[1] for name, y in listed(rows))


def test_a_stray_class_folder_is_named(tmp_path):
    root = write_folders(tmp_path / "VLCS", BENCHMARKS["vlcs"][1], "abcde", count=1)
    write_image(root / "SUN09" / "extra" / "0.jpg")

    with pytest.raises(UserError, match=r'6 classes.*"extra"'):
        prepare("vlcs", tmp_path)


def test_own_images_hold_out_each_domain_by_name(tmp_path):
    write_folders(tmp_path / "own", ["NA", "10", "9", "café $x"])

    study = run_spec(tmp_path, SPEC.format(name="image-folder") + 'path = "own"')

    held_out = query(study, "SELECT test_domain FROM trials").test_domain
    assert sorted(held_out) == ["10", "9", "NA", "café $x"]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ([], "there is no folder"),
        (["cat/0.jpg", "dog/0.jpg"], "domain/class/image"),
        (["a/cat/0.jpg", "a/dog/0.jpg"], "two or more domains"),
        (["a/cat/0.jpg", "b/cat/0.jpg"], 'the one class "cat"'),
        (["a/cat/0.jpg", "a/dog/0.jpg", "b/Dog/0.jpg"], 'folders "Dog" and "dog"'),
        (["a/cat/0.jpg", "a/dog/0.jpg", "b/0.jpg"], "b has no images in class folders"),
    ],
)
def test_a_wrong_layout_of_own_images_is_explained(tmp_path, files, complaint):
    for name in files:
        write_image(tmp_path / "own" / name)

    with pytest.raises(UserError, match=complaint):
        run_spec(tmp_path, SPEC.format(name="image-folder") + 'path = "own"')


def test_a_class_that_only_the_held_out_domain_has_is_named(tmp_path):
    write_folders(tmp_path / "own")
    write_folders(tmp_path / "own", ["b"], ["grey"])
    spec = write_spec(tmp_path, SPEC.format(name="image-folder") + 'path = "own"')
    said = []

    Preparer(tmp_path, said.append).lanes(load_study(spec).cells, [0])

    assert '(b/in) are of classes that no training row has: "grey"' in "".join(said)


def test_an_unreadable_test_image_stops_the_run_before_any_trial(tmp_path):
    (write_benchmark(tmp_path, "pacs") / "art_painting/dark/bad.png").write_text("oops")

    with pytest.raises(UserError, match=r"art_painting/dark/bad\.png: not an image"):
        run_spec(tmp_path, SPEC.format(name="pacs"))
    assert not list(tmp_path.glob("study/trials/*"))


def test_results_from_before_an_image_was_deleted_are_not_pooled(tmp_path):
    root = write_benchmark(tmp_path, "pacs")
    run_spec(tmp_path, SPEC.format(name="pacs"))
    (root / "photo/dark/0.jpg").unlink()

    with pytest.raises(UserError, match="data"):
        run_spec(tmp_path, SPEC.format(name="pacs"), "seeds=[0, 1]")


def test_waterbirds_names_its_plain_and_train_weighted_accuracy_apart(tmp_path):
    miniatures.write_waterbirds(tmp_path)
    rows = prepare("waterbirds", tmp_path)["val"]
    by_background = torch.eye(2)[rows.columns["group"] % 2]

    metrics = dataset("waterbirds").task().metrics(by_background, rows)

    assert metrics["accuracy"] == 0.5
    assert metrics["train_weighted_accuracy"] == pytest.approx((6 + 2) / 10)
    assert metrics["worst_group_accuracy"] == metrics["accuracy/waterbird on land"] == 0


def test_waterbirds_reports_an_empty_group_and_does_not_score_it(tmp_path):
    miniatures.write_waterbirds(tmp_path, [(6, 1, 1, 2), (2, 2, 2, 2), (3, 3, 0, 3)])

    study = run_spec(tmp_path, SPEC.format(name="waterbirds"))

    assert last_scores(study)[["val_score", "id_score", "ood_score"]].tolist() == [1, 1, 1]
    [empty] = query(study, "SELECT split FROM splits WHERE size = 0").split
    assert "waterbird on land" in empty
    assert "100.0" in command("report", "--study", study)


def test_a_wrong_value_in_wilds_metadata_is_named(tmp_path):
    path = miniatures.write_waterbirds(tmp_path) / "metadata.csv"
    path.write_text(path.read_text().replace("bird_1.jpg,0,0", "bird_1.jpg,0,7"))

    with pytest.raises(UserError, match='row 2, column "split": "7"'):
        prepare("waterbirds", tmp_path)


def test_camelyon17_holds_out_whole_hospitals_whatever_split_says(tmp_path):
    miniatures.write_camelyon17(tmp_path)

    splits = prepare("camelyon17", tmp_path)

    assert {name: np.bincount(rows.env, minlength=5).tolist() for name, rows in splits.items()} == {
        "train": [6, 0, 0, 6, 6],
        "id_val": [2, 0, 0, 2, 2],
        "val": [0, 8, 0, 0, 0],
        "test": [0, 0, 8, 0, 0],
    }


@pytest.mark.parametrize(("select_on", "val_score"), [("id_val", 1), ("val", 0)])
def test_camelyon17_selects_on_the_chosen_validation_set(tmp_path, select_on, val_score):
    root = miniatures.write_camelyon17(tmp_path)
    for path in root.glob("patches/patient_005_*/*"):  # hospital 1 stains the other way round
        Image.eval(Image.open(path), lambda level: 255 - level).save(path)

    spec = SPEC.format(name="camelyon17") + f'select_on = "{select_on}"'
    study = run_spec(tmp_path, spec, "algorithms.0.name=irm")

    assert last_scores(study)[["val_score", "id_score", "ood_score"]].tolist() == [val_score, 1, 1]
    assert "camelyon17" in command("report", "--study", study)


def test_imagenet_9_takes_the_argmax_over_all_thousand_classes(tmp_path):
    miniatures.write_backgrounds(tmp_path)
    rows, task = prepare("backgrounds", tmp_path)["original"], dataset("backgrounds").task()
    outputs = torch.zeros(4, 1000)  # of a dog, a bird, a vehicle and a fish
    outputs[range(4), [268, 7, 880, 389]] = 1

    assert task.scores(outputs, rows).tolist() == [True] * 4
    outputs[[0, 1], [171, 999]] = 2  # neither is in any of the nine
    assert task.scores(outputs, rows).tolist() == [False, False, True, True]


def test_imagenet_9_classes_have_their_published_numbers_of_imagenet_classes():
    losses = dataset("backgrounds").task().losses(torch.zeros(9, 1000), 1000 + torch.arange(9))

    assert (1000 * (-losses).exp()).round().tolist() == [116, 52, 42, 36, 35, 27, 26, 20, 16]


def test_backgrounds_accumulates_and_scores_every_variant_and_the_gap(tmp_path):
    miniatures.write_backgrounds(tmp_path)
    write_image(tmp_path / "bg_challenge/mixed_rand/val/08_fish/n0_1.JPEG", 220)
    write_image(tmp_path / "bg_challenge/original/val/00_dog/n0_2.JPEG", 220)

    study = run_spec(
        tmp_path,
        SPEC.format(name="backgrounds"),
        "datasets.0.train={ epochs = 40, micro_batch = 4, eval_every = 39 }",
    )

    assert last_scores(study)[["val_score", "id_score", "ood_score"]].tolist() == [1, 3 / 5, 1 / 4]
    last = query(study, "SELECT * FROM metrics WHERE step = 39")
    assert set(last.split) == {"train", "val", *miniatures.VARIANTS}
    assert last[last.metric == "background_gap"].value.tolist() == [2 / 4 - 1 / 4]
    assert "25.0" in command("report", "--study", study)


def test_a_folder_that_is_no_imagenet_class_is_refused(tmp_path):
    miniatures.write_backgrounds(tmp_path, miniatures.VARIANTS[:3])
    write_image(tmp_path / "imagenet/train/n99999999/0.JPEG")

    with pytest.raises(UserError, match="n99999999 is not a class of ImageNet-1k"):
        prepare("backgrounds", tmp_path)


def test_a_name_alone_is_domainbeds_protocol(tmp_path):
    (tmp_path / "s.toml").write_text('datasets = [{ name = "domain-net" }]')
    [cell] = load_study(tmp_path / "s.toml").cells
    model, train, optimizer = (cell.params()[key] for key in ("model", "train", "optimizer"))

    assert cell.held_out == ("clipart",)
    assert (model["arch"], model["batch_norm"]) == ("resnet50.tv_in1k", "frozen")
    assert (train["steps"], train["batch_size"], train["eval_every"]) == (5001, 5 * 32, 1000)
    assert optimizer["lr"] == 5e-5


@pytest.mark.parametrize(
    ("spec", "cells"),
    [
        ("domainbed", 7 * 10),
        ("backgrounds", 2),
        ("pacs-frozen", 4 * 5),
        ("optimizer-study", (2 + 5 + 2) * 10 + 2),
    ],
)
def test_a_bundled_spec_plans_its_whole_design(spec, cells):
    assert len(load_study(SPECS / f"{spec}.toml").cells) == cells


def test_data_show_draws_a_row_of_each_domains_own_images(tmp_path, monkeypatch):
    colours = {"a": (255, 0, 0), "b": (0, 255, 0), "c": (0, 0, 255)}
    for path in write_folders(tmp_path / "own").rglob("*.jpg"):
        Image.new("RGB", (8, 8), colours[path.parts[-3]]).save(path)
    monkeypatch.chdir(tmp_path)

    printed = command("data", "show", "image-folder", "--set", "path=own", "--count", 3)

    pixels = np.asarray(Image.open(printed.strip()).convert("RGB")).astype(int)
    rows = [np.nonzero(abs(pixels - colour).max(2) < 9)[0] for colour in colours.values()]
    assert min(map(len, rows)) > 10_000
    assert rows[0].max() < rows[1].min() <= rows[1].max() < rows[2].min()


def test_data_show_draws_every_image_dataset_of_a_spec(tmp_path):
    miniatures.write_waterbirds(tmp_path)
    spec = tmp_path / "s.toml"
    spec.write_text('datasets = [{ name = "colored-digits" }, { name = "waterbirds" }]')

    command("data", "show", spec, "--data", tmp_path, "--out", tmp_path / "x.svg", "--count", 2)

    assert "-90%" in (tmp_path / "x-colored-digits.svg").read_text()
    assert "train, env 3" in (tmp_path / "x-waterbirds.svg").read_text()
