"""DomainBed's five image sets (Gulrajani and Lopez-Paz, 2021), in the folders that it prepares."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from oodbench.api import (
    Classification,
    Protocol,
    Remote,
    Source,
    Split,
    Task,
    UserError,
    domain_splits,
)
from oodbench.api.files import leaves_folder
from oodbench.api.images import list_classes, subfolders
from oodbench.builtin.datasets.copies import write_class_folders
from oodbench.builtin.datasets.fine_tuning import image_protocol
from oodbench.builtin.datasets.folders.base import ClassFolders

_DUPLICATES = Remote(
    "https://raw.githubusercontent.com/facebookresearch/DomainBed/main/domainbed/misc/"
    "domain_net_duplicates.txt",
    checksum="md5:adc7b54410f8d1c5c201ae1605e553b5",
    optional=True,
)
_DRIVE = "DomainBed's links to Google Drive are reported to be dead."
_ANIMALS = "bird bobcat cat coyote dog empty opossum rabbit raccoon squirrel"


class _Benchmark(ClassFolders):
    source: ClassVar[Source]
    sizes: ClassVar[dict[str, int]]
    """The published number of images in each domain, in DomainBed's order."""
    classes: ClassVar[int]
    eval_every: ClassVar[int] = 300

    def domains(self) -> Sequence[str]:
        return list(self.sizes)

    def protocol(self) -> Protocol:
        return image_protocol(self.domains()[0], eval_every=self.eval_every)

    def task(self) -> Task:
        return Classification(shape=(3, self.image_size, self.image_size), outputs=self.classes)

    def sources(self) -> Sequence[Source]:
        return [self.source]

    def legend(self, raw: Path) -> Mapping[str, Any]:
        return {"classes": self._locate(raw)[2]}

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        root, folders, classes = self._locate(raw)
        if len(classes) > self.classes:
            stray = min(classes, key=lambda c: sum((root / d / c).is_dir() for d in folders))
            raise UserError(
                f"{root} has {len(classes)} classes, and should have {self.classes}. "
                f'Remove or rename the folders that do not belong, such as "{stray}".'
            )
        listed = [list_classes(root, folder, classes) for folder in folders]
        names, targets = map(np.concatenate, zip(*listed, strict=True))
        env = np.repeat(np.arange(len(folders)), [len(names) for names, _ in listed])
        rows = self.rows(root, names, classes, targets, env, upright=False)
        published = list(self.sizes.values())
        return self.scored(rows, domain_splits(rows, self.domains(), seed, self.holdout, published))

    def _locate(self, raw: Path) -> tuple[Path, list[str], list[str]]:
        """Return the dataset's folder, each domain's folder in it, and all domains' classes."""
        if self.source.missing(raw):
            raise UserError(self.source.instructions(raw))
        root = raw / self.source.folder
        folders = [min(root.glob(_pattern(domain))).name for domain in self.sizes]
        return root, folders, sorted({name for f in folders for name in subfolders(root / f)})


def _pattern(domain: str) -> str:
    return domain.replace(" ", "[ _]")  # mirrors write "Real_World"


def _source(
    name: str,
    folder: str,
    sizes: dict[str, int],
    files: Sequence[Remote],
    size: int,
    **others: Any,
) -> Source:
    expects = tuple(f"{_pattern(domain)}/*/*" for domain in sizes)
    terms = "Its authors' terms apply. A folder prepared for DomainBed works as it is."
    others |= {"terms": terms, "from_tables": write_class_folders}
    return Source(name, folder, expects, tuple(files), size, **others)


def _drive(identifier: str, name: str) -> list[Remote]:
    # `confirm` skips the page that says a large file was not scanned for viruses.
    url = f"https://drive.usercontent.google.com/download?id={identifier}&export=download&confirm=t"
    return [Remote(url, name)]


def _sort_camera_traps(folder: Path) -> None:
    """File each photograph under its location, once for every animal that it shows."""
    photographs = folder / "eccv_18_all_images_sm"
    if not photographs.is_dir():
        return  # a copy that is sorted already
    for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test"):
        path = folder / "eccv_18_annotation_files" / f"{part}_annotations.json"
        try:
            notes = json.loads(path.read_bytes())
            images = {image["id"]: image for image in notes["images"]}
            categories = {category["id"]: category["name"] for category in notes["categories"]}
            for note in notes["annotations"]:
                image, animal = images[note["image_id"]], categories[note["category_id"]]
                location, name = f"location_{image['location']}", Path(image["file_name"]).name
                if location in TerraIncognita.sizes and animal in _ANIMALS.split():
                    (folder / location / animal).mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(photographs / name, folder / location / animal / name)
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"the photographs cannot be sorted by {path.name} ({error}). "
                "Both the images' archive and the annotations' are needed."
            ) from None
    shutil.rmtree(photographs)
    shutil.rmtree(path.parent)


def _drop_duplicates(folder: Path) -> None:
    listing = folder / _DUPLICATES.name
    if listing.exists():
        for name in listing.read_text("utf-8").split():
            if not leaves_folder(name):
                (folder / name).unlink(missing_ok=True)
        listing.unlink()


class PACS(_Benchmark):
    """Seven kinds of object as paintings, cartoons, photographs and sketches (Li et al., 2017)."""

    classes: ClassVar[int] = 7
    sizes: ClassVar[dict[str, int]] = {
        "art_painting": 2048,
        "cartoon": 2344,
        "photo": 1670,
        "sketch": 3929,
    }
    source: ClassVar[Source] = _source(
        "pacs",
        "PACS",
        sizes,
        _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "PACS.zip"),
        180_000_000,
        notice=_DRIVE,
        copies=("hf://datasets/flwrlabs/pacs",),
    )


class VLCS(_Benchmark):
    """Five kinds of object in four collections of photographs (Fang et al., 2013)."""

    classes: ClassVar[int] = 5
    sizes: ClassVar[dict[str, int]] = {
        "Caltech101": 1415,
        "LabelMe": 2656,
        "SUN09": 3282,
        "VOC2007": 3376,
    }
    source: ClassVar[Source] = _source(
        "vlcs",
        "VLCS",
        sizes,
        _drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", "VLCS.tar.gz"),
        4 * 10**9,
        notice=_DRIVE,
    )


class OfficeHome(_Benchmark):
    """65 everyday objects as art, clip art, products and photos (Venkateswara et al., 2017)."""

    classes: ClassVar[int] = 65
    sizes: ClassVar[dict[str, int]] = {
        "Art": 2427,
        "Clipart": 4365,
        "Product": 4439,
        "Real World": 4357,
    }
    source: ClassVar[Source] = _source(
        "office-home",
        "office_home",
        sizes,
        _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", "office_home.zip"),
        10**9,
        notice=_DRIVE,
        copies=("hf://datasets/flwrlabs/office-home",),
    )


class TerraIncognita(_Benchmark):
    """Nine animals, or none, at four camera traps (Beery et al., 2018)."""

    classes: ClassVar[int] = 10
    sizes: ClassVar[dict[str, int]] = {
        "location_100": 4741,
        "location_38": 9736,
        "location_43": 3970,
        "location_46": 5883,
    }
    source: ClassVar[Source] = _source(
        "terra-incognita",
        "terra_incognita",
        sizes,
        [
            Remote(f"https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/{name}")
            for name in ("eccv_18_annotations.tar.gz", "eccv_18_all_images_sm.tar.gz")
        ],
        6 * 10**9,
        arrange=_sort_camera_traps,
    )


class DomainNet(_Benchmark):
    """345 kinds of object in six styles (Peng et al., 2019), without the duplicates."""

    eval_every: ClassVar[int] = 1000
    classes: ClassVar[int] = 345
    sizes: ClassVar[dict[str, int]] = {
        "clipart": 48_129,
        "infograph": 51_605,
        "painting": 72_266,
        "quickdraw": 172_500,
        "real": 172_947,
        "sketch": 69_128,
    }
    source: ClassVar[Source] = _source(
        "domain-net",
        "domain_net",
        sizes,
        [_DUPLICATES]
        + [
            Remote(f"http://csr.bu.edu/ftp/visda/2019/multi-source/{name}.zip")
            for name in (
                *("groundtruth/clipart", "infograph", "groundtruth/painting"),
                *("quickdraw", "real", "sketch"),
            )
        ],
        18 * 10**9,
        arrange=_drop_duplicates,
        copies=("hf://datasets/wltjr1007/DomainNet",),
    )
