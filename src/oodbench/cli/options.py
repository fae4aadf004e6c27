"""Options that several commands share."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    TEXT = "text"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"
    LATEX = "latex"


FormatOption = Annotated[Format, typer.Option("--format", help="How to write tables.")]
StudyOption = Annotated[
    Path | None,
    typer.Option("--study", metavar="DIR", help="The study. Default: the newest under runs/."),
]
DataOption = Annotated[
    Path | None,
    typer.Option(
        "--data",
        metavar="DIR",
        envvar="OODBENCH_DATA",
        help="The folder that holds datasets. Default: the user's cache folder.",
    ),
]
SpecArgument = Annotated[Path, typer.Argument(metavar="SPEC", help="The study's TOML file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in search.trials=2."),
]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=1024,
        metavar="N",
        help="Trials at once. Default: by GPUs, else by cores. 0 stays in this process.",
    ),
]
Names = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only these cells. May be repeated.")
]
PluginOption = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="A Python file whose hooks add plugins."),
]


def plugin_names(*kinds: str) -> list[str]:
    from oodbench.plugin import registry

    return [name for kind in kinds or registry.KINDS for name in registry.catalogue().entries[kind]]


def load_plugin_files(option: list[Path] | None) -> None:
    from oodbench.plugin import registry

    for file in option or ():
        registry.add_file(file)


def study_folder(option: Path | None) -> Path:
    """Resolve `--study`, saying which study was taken if none was named."""
    from oodbench.store import find_study

    folder = find_study(option)
    if option is None:
        print(f"Study: {folder}", file=sys.stderr)
    return folder


def data_folder(option: Path | None) -> Path:
    """Resolve `--data`."""
    from platformdirs import user_cache_path

    return (option or user_cache_path("oodbench") / "data").expanduser().resolve()
