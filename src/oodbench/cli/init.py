"""`oodbench init` and `oodbench schema`: what helps to write a spec."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from oodbench.cli.options import PluginOption, load_plugin_files
from oodbench.util.errors import UserError, suggest
from oodbench.util.files import replacing

app = typer.Typer()


def bundled_specs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the specs inside the package; a checkout has them at its top.
    folders = (package / "benchmarks", package.parents[1] / "benchmarks")
    paths = next((sorted(folder.glob("*.toml")) for folder in folders if folder.is_dir()), [])
    return {path.stem: path for path in paths}


@app.command()
def init(
    benchmark: Annotated[
        str | None,
        typer.Argument(
            help=f"One of: {', '.join(bundled_specs())}. Default: quickstart.",
            autocompletion=lambda: list(bundled_specs()),
        ),
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="PATH", help="Your own table, or folder of images."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The table's column to predict.")
    ] = None,
    domain: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The table's column of domains.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting of the data, as in time=date."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: NAME.toml, in this folder.")
    ] = None,
) -> None:
    """Write a bundled spec, or one for your own data."""
    if benchmark if source else (target or domain or settings):
        raise UserError("Give a bundled spec's name alone, or else --from with its options.")
    specs, name = bundled_specs(), (benchmark or "quickstart").removesuffix(".toml")
    if source is None and name not in specs:
        raise UserError(f'There is no bundled spec "{name}". {suggest(name, specs)}')
    if source:
        name = re.sub(r"[^\w-]+", "-", source.resolve().name.split(".")[0]).strip("-") or "study"
    spec = out or Path(f"{name}.toml")
    if spec.exists():
        raise UserError(f"{spec} already exists. Move it, or name another file with --out.")
    if source:
        from oodbench.cli.starter import starter_spec
        from oodbench.spec.file import with_overrides

        named = {key: value for key, value in (("target", target), ("domain", domain)) if value}
        text, remarks = starter_spec(
            source, named | with_overrides({}, settings or ()), spec.parent
        )
        print("\n".join(remarks))
    else:
        text = specs[name].read_text("utf-8")
    with replacing(spec) as draft:
        draft.write_text(text, "utf-8")
    print(f"Wrote {spec}. To run it: oodbench run {shlex.quote(str(spec))}")


@app.command()
def schema(files: PluginOption = None) -> None:
    """Print a JSON Schema of the spec, with the installed plugins' settings, for editors."""
    from oodbench.spec.schema import spec_schema

    load_plugin_files(files)
    print(json.dumps(spec_schema(), indent=1))
