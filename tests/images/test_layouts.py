"""A user's folders, as people keep them."""

import re

import numpy as np
import pytest
import torch
from images.miniatures import batch, write_folders, write_image

from oodbench.api import UserError
from oodbench.builtin.datasets.folders.layout import guess_layout
from oodbench.builtin.datasets.image_folder import ImageFolder

AB, PETS = ["a", "b"], ["cat", "dog"]


def write(root, pattern, *levels, count=5):
    """Write `count` images in the folder that `pattern` gives for each choice from `levels`."""
    for number, choice in enumerate(np.ndindex(*map(len, levels), count)):
        names = [level[i] for level, i in zip(levels, choice, strict=False)]
        write_image(root / pattern.format(*names) / f"{number}.png", shape=(4, 4), seed=number)
    return root


def splits_of(root, seed=0, **settings):
    splits = ImageFolder(path=root, image_size=8, **settings).prepare(root, seed)
    return {split.name: split.rows for split in splits}


def parts(rows, position):
    return {name.split("/")[position] for name in rows.columns["name"]}


@pytest.mark.parametrize(
    ("pattern", "first", "layout"),
    [
        ("{}/{}", AB, "domain/class"),
        ("{}/{}/patient", AB, "domain/class"),
        ("photos/{}/{}", AB, "*/domain/class"),
        ("{}/images/{}", AB, "domain/*/class"),
        ("{}/{}", ["Training", "Testing"], "split/class"),
        ("{0}/{0}/{1}", ["seg_train", "seg_test"], "split/*/class"),
        ("{}/{}", ["train_station", "test_track", "harbour"], "domain/class"),
        ("{1}/{1}-patient-{0}", AB, "class"),
    ],
)
def test_the_layout_is_found(tmp_path, pattern, first, layout):
    assert guess_layout(write(tmp_path, pattern, first, PETS, count=1)) == layout


def test_splits_within_domains_are_pooled_and_are_no_classes(tmp_path):
    splits = splits_of(write(tmp_path, "{}/{}/{}", AB, ["train", "test"], PETS))

    assert [len(rows) for rows in splits.values()] == [16, 4, 16, 4]
    assert set(splits["a/in"].columns["label"]) == set(PETS)


def test_domains_may_lie_within_classes(tmp_path):
    rows = splits_of(write(tmp_path, "{}/{}", PETS, AB), layout="class/domain")["b/in"]

    assert parts(rows, 1) == {"b"}
    assert [PETS[y] for y in rows.targets] == [name[:3] for name in rows.columns["name"]]


@pytest.mark.parametrize(
    ("folders", "sources", "sizes"),
    [
        (["train", "valid", "test"], ["train", "valid", "test"], [10, 10, 10]),
        (["train", "test"], ["train", "train", "test"], [8, 2, 10]),
        (["train", "val"], ["train", "train", "val"], [8, 2, 10]),
    ],
)
def test_a_users_own_splits_are_kept(tmp_path, folders, sources, sizes):
    splits = splits_of(write(tmp_path, "{}/{}", folders, PETS))

    assert list(splits) == ["train", "val", "test"]
    assert [parts(rows, 0) for rows in splits.values()] == [{source} for source in sources]
    assert list(map(len, splits.values())) == sizes


def test_a_test_folder_without_labels_gives_way_to_val_or_is_refused(tmp_path):
    write(write(tmp_path, "train/{}", PETS), "test")
    with pytest.raises(UserError, match="test has no images in class folders"):
        splits_of(tmp_path)

    assert parts(splits_of(write(tmp_path, "val/{}", PETS))["test"], 0) == {"val"}


def test_classes_alone_are_split_at_random_only_when_asked(tmp_path):
    write(tmp_path, "{}", PETS, count=25)
    with pytest.raises(UserError, match='layout = "class" tests on a random share'):
        splits_of(tmp_path)

    splits = splits_of(tmp_path, layout="class").values()

    assert list(map(len, splits)) == [32, 8, 10]
    assert len({row for rows in splits for row in rows.index}) == 50


@pytest.mark.parametrize("entity", ["folder", r"/p(\d+)/"])
@pytest.mark.parametrize("layout", ["auto", "*/class"])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_patients_images_stay_on_one_side(tmp_path, entity, layout, seed):
    for number, domain in enumerate(AB):
        write(tmp_path / domain, "{}/p{}", PETS, range(5 * number, 5 * number + 5), count=1)

    splits = splits_of(tmp_path, seed, entity=entity, layout=layout).values()

    assert all(map(len, splits))
    assert sum(len(parts(rows, 2)) for rows in splits) == 10


def test_what_was_guessed_or_left_out_is_noted(tmp_path):
    assert not ImageFolder(path=write(tmp_path / "plain", "{}/{}", AB, PETS, count=1)).notes()
    root = write(tmp_path / "own", "all/{}/{}/visit", AB, PETS, count=1)
    for name in ("all/a/cat/scan.dcm", "all/b/loose.png", "README.md"):
        (root / name).touch()

    layout, left_out, nested = ImageFolder(path=root).notes()

    assert "*/domain/class/image" in layout
    assert re.fullmatch(r"2 files .* all/a/cat/scan\.dcm", left_out)
    assert 'entity = "folder"' in nested


def test_an_image_without_an_entity_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a/cat/0\.png has none"):
        splits_of(write(tmp_path, "{}/{}", AB, PETS), entity="folder")


def test_any_metric_is_the_score_over_all_rows_together(tmp_path):
    write(tmp_path, "{}/{}", AB, PETS, count=1)

    task = ImageFolder(path=tmp_path, score="macro_f1").task()

    assert (task.val.metric, task.ood.metric, task.val.pooled) == ("macro_f1", "macro_f1", True)
    assert task.class_names == ("cat", "dog")
    with pytest.raises(UserError, match='Did you mean "auroc"'):
        ImageFolder(path=tmp_path, score="aucroc").task()


def test_a_batch_does_not_grow_with_hundreds_of_domains(tmp_path):
    protocol = ImageFolder(path=write(tmp_path, "{}/{}", range(12), PETS, count=1)).protocol()

    assert (protocol.train["batch_size"], protocol.batch_per_domain) == (256, None)


def test_new_images_are_read_as_evaluation_reads_them_with_the_classes_that_folders_name(tmp_path):
    dataset = ImageFolder(path=write_folders(tmp_path / "own", AB, PETS, 1), image_size=8)
    images = next(dataset.prepare(tmp_path, 0)).rows.inputs
    legend = {"shape": [3, 8, 8], **images.legend(), "classes": dataset.task().class_names}
    write_image(tmp_path / "own/b/fox/0.png")

    def read(place):
        [new] = dataset.read_new(tmp_path / place, legend)
        return new

    assert read("own").names[:2] == ["a/cat/0.jpg", "a/dog/0.jpg"]
    assert torch.equal(batch(read("own").inputs, range(4)), batch(images, range(4)))
    assert read("own").targets.tolist() == [0, 1, 0, 1, -1]
    assert read("own/a/dog/0.jpg").targets.tolist() == [1]
    assert read("own/b/fox").targets is None
    (tmp_path / "own/b/fox/1.png").write_text("oops")
    with pytest.raises(UserError, match=r"fox/1\.png: not an image"):
        read("own")
