"""`oodbench data get`, `check` and `show`."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodbench.cli.options import DataOption, Format, FormatOption, data_folder, plugin_names
from oodbench.util.errors import UserError

if TYPE_CHECKING:
    from oodbench.api import Dataset, Source

app = typer.Typer(help="Get, check and look at datasets.", no_args_is_help=True)

NameArgument = Annotated[
    str,
    typer.Argument(
        metavar="NAME",
        help="A dataset, or a spec for all of its datasets.",
        autocompletion=lambda: plugin_names("dataset"),
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting of the dataset, or a spec's key."),
]


@app.command()
def get(
    name: NameArgument,
    origins: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="PLACE",
            help="An archive, a folder, a mirror's URL or hf://datasets/OWNER/NAME. Repeat it for "
            "several archives.",
        ),
    ] = None,
    data: DataOption = None,
    overrides: SetOption = None,
) -> None:
    """Download or unpack a dataset into the data folder."""
    raw = data_folder(data)
    part = _part(name)
    datasets = {} if part else _datasets(name, overrides or ())
    sources = [part] if part else _sources(datasets.values())
    missing = [source for source in sources if source.missing(raw)]
    if origins and not sources:
        raise UserError(f"{name} reads nothing from the data folder, so --from has no use.")
    if origins and len(missing) > 1:
        commands = (f"\n  oodbench data get {source.name} --from PLACE" for source in missing)
        raise UserError(f"{name} has several parts. Get one at a time:{''.join(commands)}")
    # What can be downloaded comes first, as a part that needs a licence ends the command.
    for source in sorted(sources, key=lambda source: not source.files):
        if source in missing:
            source.get(raw, origins or ())
        source.verify(raw)
        print(
            f"{source.name} is {'now' if source in missing else 'already'} in {raw / source.folder}"
        )
    for dataset in datasets.values():
        dataset.fetch(raw)
    if not sources:
        print(f"{name} needs no download.")


@app.command()
def check(
    name: NameArgument,
    data: DataOption = None,
    overrides: SetOption = None,
    form: FormatOption = Format.TEXT,
) -> None:
    """Verify a dataset: its layout, checksums and every file. Show its sizes."""
    import pandas as pd

    from oodbench.report.formats import render

    raw = data_folder(data)
    if part := _part(name):
        part.verify(raw)
        print(f"{raw / part.folder} has the expected layout, and any known checksums.")
        return
    datasets = _datasets(name, overrides or ())
    for source in _sources(datasets.values()):
        source.verify(raw)
    sizes = pd.DataFrame(
        (label, split.name, split.role, len(split.rows), split.published)
        for label, dataset in datasets.items()
        for split in dataset.prepare(raw, 0)
    ).set_axis(["dataset", "split", "role", "rows", "published"], axis=1)
    sizes = sizes.astype({"published": "Int64"})
    print(render(sizes, form))
    for label, dataset in datasets.items():
        print(f"{label}: {_summary(dataset, raw)}", file=sys.stderr)
    differing = (sizes["rows"] != sizes["published"]).sum()
    verdict = f" {differing} splits differ from their published sizes." if differing else ""
    print(f"Every file can be read.{verdict}", file=sys.stderr)


@app.command()
def show(
    name: NameArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A .png, .pdf or .svg file. Default: NAME-samples.png."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=32, help="Samples per domain.")] = 8,
    augmented: Annotated[
        bool, typer.Option("--augmented", help="Show them as training sees them.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides the samples.")] = 0,
    data: DataOption = None,
    overrides: SetOption = None,
) -> None:
    """Draw sample inputs from each domain of an image dataset."""
    from oodbench.cli.gallery import save_gallery

    if out and out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UserError(f"--out {out} must end in .png, .pdf or .svg.")
    raw = data_folder(data)
    datasets = _datasets(name, overrides or ())
    drawn = {label: d for label, d in datasets.items() if d.task().modality == "image"}
    if not drawn:
        raise UserError(f"{name} has no images to show.")
    for dataset in drawn.values():
        dataset.fetch(raw)
    for label, dataset in drawn.items():
        stem = "".join(sign if sign.isalnum() else "-" for sign in label)
        path = out or Path(f"{stem}-samples.png")
        if out and len(drawn) > 1:
            path = out.with_stem(f"{out.stem}-{stem}")
        save_gallery(list(dataset.prepare(raw, seed)), path, label, count, augmented, seed)
        print(path)


def _summary(dataset: "Dataset", raw: Path) -> str:
    """Say how the files were understood."""
    from oodbench.analysis.labels import some

    task = dataset.task()
    names = task.class_names or dataset.legend(raw).get("classes", ())
    target = f"{task.classes} classes" if task.classes else "a regression"
    text = f"{task.modality} inputs and {target}" + (f" ({some(names, 12)})." if names else ".")
    if dataset.domains():
        text += " In a domain that is held out, train becomes test and val becomes oracle."
    return text


def _datasets(name: str, overrides: Sequence[str]) -> dict[str, "Dataset"]:
    """Return the dataset of this name, or a spec's different datasets, by label."""
    from pydantic import ValidationError

    from oodbench.plugin import registry
    from oodbench.spec import load_study
    from oodbench.spec.entries import Resolver
    from oodbench.spec.file import with_overrides
    from oodbench.util.tomlfile import reason

    if not name.endswith(".toml"):
        registry.find("dataset", name)
        settings = Resolver(Path.cwd()).plugin(
            "dataset", with_overrides({"name": name}, overrides), name
        )
        values = {key: setting.values[0].used for key, setting in settings.items()}
        try:
            return {name: registry.build("dataset", values)}
        except ValidationError as error:
            raise UserError(f"{name}: {reason(error)}.") from None
    cells = load_study(Path(name), overrides).cells
    labels = {json.dumps(cell.params()["dataset"]): cell.labels["dataset"] for cell in cells}
    datasets: dict[str, Dataset] = {}
    for number, (text, label) in enumerate(labels.items(), start=1):
        key = f"{label} {number}" if label in datasets else label
        datasets[key] = registry.build("dataset", json.loads(text))
    return datasets


def _sources(datasets: Iterable["Dataset"]) -> list["Source"]:
    return list(dict.fromkeys(source for dataset in datasets for source in dataset.sources()))


def _part(name: str) -> "Source | None":
    """Return the files of this name, such as "mnist", which are no dataset by themselves."""
    from oodbench.plugin import registry

    known = registry.catalogue().entries["dataset"]
    if name in known or name.endswith(".toml"):
        return None
    for other in known:
        try:
            sources = registry.build("dataset", {"name": other}).sources()
        except (UserError, ValueError):  # it is broken, or has settings that must be given
            continue
        if found := [source for source in sources if source.name == name]:
            return found[0]
    return None
