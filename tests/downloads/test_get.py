"""`oodbench data get` and `check`, against a server on the loopback address."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from harness import run_spec
from images import miniatures
from images.miniatures import BENCHMARKS, write_folders, write_image
from typer.testing import CliRunner

from oodbench.api import Remote, Source, UserError
from oodbench.builtin.datasets.domainbed import DomainNet
from oodbench.cli import app

PACS_DOMAINS = BENCHMARKS["pacs"][1]


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def data(raw):
    def run(*arguments):
        words = ["data", *map(str, arguments), "--data", str(raw)]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return run


def pack(folder, path, kind="zip"):
    """Archive a folder's content at `path`, and return the bytes."""
    made = shutil.make_archive(str(path.with_name("packed")), kind, folder)
    shutil.move(made, path)
    return path.read_bytes()


@pytest.fixture
def pacs_zip(tmp_path):
    write_folders(tmp_path / "download" / "kfold", PACS_DOMAINS, count=3)
    pack(tmp_path / "download", tmp_path / "PACS.zip")
    return tmp_path / "PACS.zip"


def count(folder):
    return sum(path.is_file() for path in folder.rglob("*"))


def leftovers(raw):
    return [path.name for path in raw.iterdir() if path.suffix != ".lock"]


def pair(server):
    """Describe a small set of two loose files on the server."""
    server.files = {"/a.gz": gzip.compress(b"first"), "/b.gz": gzip.compress(b"second")}
    files = tuple(
        Remote(server.url + path, checksum=f"md5:{hashlib.md5(gzip.decompress(body)).hexdigest()}")
        for path, body in server.files.items()
    )
    return Source("pair", "Pair/raw", ("a", "b"), files, automatic=True)


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_of_any_name_is_unpacked_from_its_own_top_folder(
    tmp_path, raw, data, pacs_zip, kind
):
    pack(tmp_path / "download", tmp_path / "copy (1)", kind)

    data("get", "pacs", "--from", tmp_path / "copy (1)")

    assert leftovers(raw) == ["PACS"]
    assert count(raw / "PACS" / "photo") == 6


@pytest.mark.parametrize("place", ["download/kfold", "download", "archives"])
def test_a_folder_is_copied_or_its_archive_unpacked(tmp_path, raw, data, pacs_zip, place):
    (tmp_path / "archives").mkdir()
    pacs_zip.rename(tmp_path / "archives" / "PACS.zip")
    (tmp_path / "download/kfold/private.txt").touch()

    data("get", "pacs", "--from", tmp_path / place)

    assert count(tmp_path / "download") == 25
    shutil.rmtree(tmp_path / "download")
    assert count(raw / "PACS") == 24


@pytest.mark.parametrize(
    ("served", "given"),
    [
        ("/m/PACS.zip", "/m"),
        ("/m/PACS.zip", "/m/"),
        ("/m/other.zip", "/m/other.zip"),
        ("/blob/", "/blob/"),
        ("/get?id=7", "/get?id=7"),
    ],
)
def test_a_mirror_is_a_folder_or_the_file_itself(raw, data, server, pacs_zip, served, given):
    server.files[served], server.lengths[served] = pacs_zip.read_bytes(), None

    data("get", "pacs", "--from", server.url + given)

    assert leftovers(raw) == ["PACS"]
    assert count(raw / "PACS") == 24


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("absent", "404"),
        ("empty", "it is empty"),
        ("cut off", "the download failed .*IncompleteRead"),
        ("half", "damaged or incomplete"),
        ("page", "it is a web page"),
        ("text", "not a zip or tar archive"),
    ],
)
def test_a_bad_download_gives_its_cause_and_leaves_nothing(
    raw, data, server, pacs_zip, fault, cause
):
    whole = pacs_zip.read_bytes()
    bodies = {"empty": b"", "page": b"<!DOCTYPE html>Quota exceeded", "text": b"denied"}
    if fault != "absent":
        server.files["/PACS.zip"] = bodies.get(fault, whole[: len(whole) // 2])
    if fault == "cut off":
        server.lengths["/PACS.zip"] = len(whole)

    with pytest.raises(UserError, match=cause):
        data("get", "pacs", "--from", server.url + "/PACS.zip")

    assert leftovers(raw) == []
    server.files["/PACS.zip"] = whole
    data("get", "pacs", "--from", server.url + "/PACS.zip")
    assert count(raw / "PACS") == 24


def test_half_a_tar_archive_is_not_installed(tmp_path, raw, data, pacs_zip):
    whole = pack(tmp_path / "download", path := tmp_path / "x.tar.gz", "gztar")
    path.write_bytes(whole[:-4])  # every file is there, but not the stream's checksum

    with pytest.raises(UserError, match="damaged or incomplete"):
        data("get", "pacs", "--from", path)
    assert leftovers(raw) == []


def test_an_archive_of_something_else_says_what_it_holds(raw, data, pacs_zip):
    with pytest.raises(UserError, match=r"no folder in it holds Caltech101.*It has kfold"):
        data("get", "vlcs", "--from", pacs_zip)
    assert leftovers(raw) == []


@pytest.mark.parametrize("member", ["dots", "absolute", "symlink", "hard link", "zip"])
def test_an_archive_never_writes_outside_its_folder(tmp_path, raw, data, member):
    outside, path = tmp_path / "outside.txt", tmp_path / "bad"
    outside.write_text("mine")
    if member == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("../../../outside.txt", "theirs")
    else:
        name = {"dots": "../../../outside.txt", "absolute": str(outside)}.get(member, "link")
        with tarfile.open(path, "w") as archive:
            if name == "link":
                link = tarfile.TarInfo(name)
                link.type = tarfile.SYMTYPE if member == "symlink" else tarfile.LNKTYPE
                link.linkname = str(outside)
                archive.addfile(link)
            file = tarfile.TarInfo(name)
            file.size = 6
            archive.addfile(file, io.BytesIO(b"theirs"))

    with pytest.raises(UserError, match="unsafe"):
        data("get", "pacs", "--from", path)

    assert outside.read_text() == "mine"
    assert leftovers(raw) == []


def test_a_small_set_is_fetched_unasked_and_once_for_two_at_a_time(raw, server):
    source = pair(server)

    with ThreadPoolExecutor(2) as drivers:
        list(drivers.map(source.ensure, [raw, raw]))

    assert server.asked == ["/a.gz", "/b.gz"]
    assert gzip.decompress((raw / "Pair/raw/b.gz").read_bytes()) == b"second"


def test_a_wrong_checksum_is_refused_and_only_that_file_is_fetched_again(raw, server):
    source = pair(server)
    server.files["/b.gz"] = gzip.compress(b"altered")

    with pytest.raises(UserError, match=r"b\.gz: its md5 checksum is"):
        source.ensure(raw)

    assert source.missing(raw) == ["a", "b"]
    server.files["/b.gz"] = gzip.compress(b"second", compresslevel=0)  # recompressed
    source.ensure(raw)
    assert server.asked == ["/a.gz", "/b.gz", "/b.gz"]


def test_files_already_there_are_kept_and_a_damaged_one_is_named(raw, server):
    source = pair(server)
    (raw / "Pair/raw").mkdir(parents=True)
    (raw / "Pair/raw/a").write_bytes(b"edited")

    source.ensure(raw)

    assert (raw / "Pair/raw/a").read_bytes() == b"edited"
    with pytest.raises(UserError, match="raw/a: its md5"):
        source.verify(raw)


def test_run_stops_for_a_large_set_with_its_size_layout_and_command(tmp_path):
    with pytest.raises(UserError) as error:
        run_spec(tmp_path, 'datasets = [{ name = "rotated-digits" }, { name = "camelyon17" }]')

    for part in ("10.7 GB", "camelyon17_v1.0/metadata.csv", "oodbench data get camelyon17"):
        assert part in str(error.value)
    assert not list(tmp_path.glob("study/trials/*"))


def test_terra_incognita_files_a_photograph_under_each_of_its_animals(tmp_path, raw, data):
    places = {"a": 100, "b": 38, "c": 43, "d": 46, "elsewhere": 7}
    for name in places:
        write_image(tmp_path / "images/eccv_18_all_images_sm" / f"{name}.jpg")
    (notes := tmp_path / "notes/eccv_18_annotation_files").mkdir(parents=True)
    parts = ("train", "cis_val", "cis_test", "trans_val", "trans_test")
    for part, (name, place) in zip(parts, places.items(), strict=True):
        animals = [1, 1, 2, 3] if name == "a" else [2]
        content = {
            "images": [{"id": name, "file_name": f"{name}.jpg", "location": place}],
            "annotations": [{"image_id": name, "category_id": animal} for animal in animals],
            "categories": [{"id": i, "name": n} for i, n in enumerate(["cat", "dog", "car"], 1)],
        }
        (notes / f"{part}_annotations.json").write_text(json.dumps(content))
    archives = [tmp_path / "images.tar.gz", tmp_path / "notes.tar.gz"]
    for archive in archives:
        pack(tmp_path / archive.name.split(".")[0], archive, "gztar")

    with pytest.raises(UserError, match="Both the images' archive and the annotations'"):
        data("get", "terra-incognita", "--from", archives[0])
    data("get", "terra-incognita", "--from", archives[0], "--from", archives[1])

    root = raw / "terra_incognita"
    assert sorted(path.relative_to(root).as_posix() for path in root.rglob("*.*")) == [
        "location_100/cat/a.jpg",
        "location_100/dog/a.jpg",
        "location_38/dog/b.jpg",
        "location_43/dog/c.jpg",
        "location_46/dog/d.jpg",
    ]


@pytest.mark.parametrize(
    ("listing", "left"), [(b"real/dark/0.jpg\nreal/dark/9.jpg\n", 11), (None, 12)]
)
def test_domain_net_drops_its_duplicates_if_the_mirror_lists_them(
    tmp_path, raw, server, listing, left
):
    for domain in BENCHMARKS["domain-net"][1]:
        folder = write_folders(tmp_path / domain, [domain], count=1)
        server.files[f"/{domain}.zip"] = pack(folder, tmp_path / "x.zip")
    server.files["/domain_net_duplicates.txt"] = listing
    files = tuple(replace(file, checksum=None) for file in DomainNet.source.files)

    replace(DomainNet.source, files=files).get(raw, [server.url])

    assert count(raw / "domain_net") == left


def test_backgrounds_comes_in_two_parts_and_imagenet_is_linked(tmp_path, raw, data):
    miniatures.write_backgrounds(own := tmp_path / "own")
    with pytest.raises(UserError, match="oodbench data get imagenet-9 --from"):
        data("get", "backgrounds", "--from", own)

    data("get", "imagenet-9", "--from", own)
    with pytest.raises(UserError, match=r"150\.0 GB\. Register"):
        data("get", "backgrounds")
    data("get", "backgrounds", "--from", own)

    assert (raw / "imagenet").readlink() == own / "imagenet"
    assert count(raw / "bg_challenge") == 8 * 4


def test_check_shows_sizes_beside_published_ones_and_names_a_bad_image(raw, data, pacs_zip):
    data("get", "pacs", "--from", pacs_zip)

    result = data("check", "pacs", "--format", "json")

    photo = next(row for row in json.loads(result.stdout) if row["split"] == "photo/in")
    assert (photo["rows"], photo["published"]) == (5, 1336)
    assert "8 splits differ" in result.stderr
    (raw / "PACS/photo/dark/0.jpg").write_text("oops")
    with pytest.raises(UserError, match=r"photo/dark/0\.jpg: not an image"):
        data("check", "pacs")


def test_a_misspelt_name_or_setting_gets_a_suggestion(data):
    with pytest.raises(UserError, match='Did you mean "pacs"'):
        data("check", "pasc")
    with pytest.raises(UserError, match='Did you mean "image_size"'):
        data("check", "pacs", "--set", "imagesize=8")


def test_real_mnist_passes_its_checksums_though_recompressed(real_data, raw, data):
    data("get", "mnist", "--from", real_data("MNIST"))

    rows = json.loads(data("check", "colored-mnist", "--format", "json").stdout)

    assert sum(row["rows"] for row in rows) == 70_000
