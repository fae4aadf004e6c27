"""Copies in the forms that the Hugging Face hub has them, written here from the miniatures."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from images import miniatures
from text import miniatures as texts

from oodbench.api import Remote, UserError
from oodbench.plugin import registry


def write_table(path, rows, **classes):
    """Store each of `classes` as `datasets` does: as numbers, with the names in the schema."""
    rows = [row | {c: names.index(row[c]) for c, names in classes.items()} for row in rows]
    features = {c: {"names": names, "_type": "ClassLabel"} for c, names in classes.items()}
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.Table.from_pylist(rows).replace_schema_metadata(described)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write(table)


def image(path):
    return {"bytes": path.read_bytes(), "path": path.name}


def write_pacs(original, path):
    files = sorted(miniatures.write_benchmark(original, "pacs").glob("*/*/*"), reverse=True)
    rows = [{"image": image(f), "domain": f.parts[-3], "label": f.parts[-2]} for f in files]
    write_table(path, rows, label=["light", "dark"])


def dataset(name):
    return registry.build("dataset", {"name": name})


def get(name, raw, *origins):
    dataset(name).sources()[0].get(raw, list(map(str, origins)))


def contents(name, raw):
    return {
        split.name: [rows.inputs.row_keys(rows.index).tolist(), *rows.targets, *rows.env]
        for split in dataset(name).prepare(raw, 0)
        for rows in [split.rows]
    }


@pytest.mark.parametrize(
    ("table", "given"),
    [
        ("copy/data/train-00000-of-00001.parquet", "copy"),
        ("copy/train.parquet", "copy/train.parquet"),
        ("copy/default/0.0.0/3941/pacs-train.arrow", "copy"),
    ],
)
def test_tables_of_pacs_give_the_originals_splits(tmp_path, table, given):
    write_pacs(tmp_path / "original", tmp_path / table)

    get("pacs", tmp_path / "data", tmp_path / given)

    assert contents("pacs", tmp_path / "data") == contents("pacs", tmp_path / "original")


@pytest.mark.parametrize("form", ["tables", "archive", "folders"])
@pytest.mark.parametrize(
    ("origin", "commit"),
    [("hf://datasets/some/pacs@v1", "v1"), ("https://huggingface.co/datasets/some/pacs", None)],
)
def test_a_repository_is_fetched_by_the_hubs_client(tmp_path, monkeypatch, form, origin, commit):
    write_pacs(original := tmp_path / "original", tmp_path / "tables/data/train.parquet")
    shutil.make_archive(tmp_path / "archive" / "any name", "zip", original)
    shutil.copytree(original, tmp_path / "folders")

    def download(name, repo_type, revision, local_dir):
        assert (name, repo_type, revision) == ("some/pacs", "dataset", commit)
        shutil.copytree(tmp_path / form, local_dir)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    get("pacs", tmp_path / "data", origin)

    assert contents("pacs", tmp_path / "data") == contents("pacs", original)


def test_tables_of_waterbirds_give_the_originals_splits(tmp_path):
    root = miniatures.write_waterbirds(tmp_path / "original")
    for split, part in pd.read_csv(root / "metadata.csv").groupby("split"):
        rows = [
            {"image": image(root / row.img_filename), "label": row.y, "place": row.place}
            for row in part.itertuples()
        ]
        write_table(tmp_path / f"copy/{['train', 'validation', 'test'][split]}/data.arrow", rows)

    get("waterbirds", tmp_path / "data", tmp_path / "copy")

    assert contents("waterbirds", tmp_path / "data") == contents("waterbirds", root.parent)


def test_camelyons_hospitals_are_known_by_name_though_each_table_numbers_its_own(tmp_path):
    root = miniatures.write_camelyon17(tmp_path / "original")
    table = pd.read_csv(root / "metadata.csv")
    names = ["train-center1", "validation-center", "test-center", "train-center2", "train-center3"]
    split = table.center.map({1: "validation", 2: "test"})
    for name, part in table.groupby(split.fillna(table.split.map({0: "train", 1: "validation"}))):
        rows = [
            row
            | {"image_id": i, "label": row["tumor"], "center": names[row["center"]]}
            | {"image": image(next(root.glob(f"*/*{row['patient']}_node_1/*x_{row['x_coord']}_*")))}
            for i, row in part.to_dict("index").items()
        ]
        own = sorted({row["center"] for row in rows})
        write_table(tmp_path / f"copy/{name}-00000-of-00001.parquet", rows, center=own)

    get("camelyon17", tmp_path / "data", tmp_path / "copy")

    assert contents("camelyon17", tmp_path / "data") == contents("camelyon17", root.parent)


@pytest.mark.parametrize("form", ["csv", "whole", "by split"])
def test_civilcomments_comes_as_its_one_file_or_as_tables(tmp_path, form):
    texts.civilcomments(original := tmp_path / "original", rows=60)
    [path] = original.rglob("*.csv")
    table = pd.read_csv(path, keep_default_na=False, na_values=dict.fromkeys(texts.IDENTITIES, ""))
    for split, part in table.groupby("split"):
        rows = part.drop(columns="split").to_dict("records")
        write_table(tmp_path / f"copy/data/{split}.parquet", rows)
    if form == "whole":
        write_table(tmp_path / "copy/raw/train.parquet", table.to_dict("records"))

    get("civilcomments", tmp_path / "data", path if form == "csv" else tmp_path / "copy")

    assert contents("civilcomments", tmp_path / "data") == contents("civilcomments", original)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": {"bytes": b"x"}, "label": 0}, r"no table in it has the columns image, domain"),
        ({"image": {"bytes": b"x"}, "label": 0, "domain": "../../.."}, "unsafe"),
        ({"image": {"path": "x.jpg"}, "label": 0, "domain": "photo"}, "does not hold it"),
        (None, "Git LFS pointer"),
    ],
)
def test_a_table_of_something_else_is_explained_and_leaves_nothing(tmp_path, row, cause):
    (path := tmp_path / "x.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    if row:
        write_table(path, [row])

    with pytest.raises(UserError, match=cause):
        get("pacs", tmp_path / "data", path)

    assert [path.name for path in (tmp_path / "data").iterdir()] == [".pacs.lock"]


def test_a_host_that_is_reported_dead_is_said_to_be_before_it_is_tried(tmp_path, server, capsys):
    source = replace(dataset("camelyon17").sources()[0], files=(Remote(f"{server.url}/x.tgz"),))

    with pytest.raises(UserError, match=r"(?s)404.*--from hf://datasets/"):
        source.get(tmp_path)

    said = capsys.readouterr().err
    assert said.index("reported to be down") < said.index("hf://") < said.index("Downloading")
