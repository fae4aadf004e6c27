"""`oodbench init` and `oodbench schema`: what helps to write a spec."""

import json
from pathlib import Path
from typing import Annotated

import typer

from oodbench.cli.options import PluginOption, load_plugin_files
from oodbench.util.errors import UserError, suggest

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
        str,
        typer.Argument(
            help=f"One of: {', '.join(bundled_specs())}.",
            autocompletion=lambda: list(bundled_specs()),
        ),
    ] = "quickstart",
) -> None:
    """Write a bundled spec into the current folder."""
    specs, name = bundled_specs(), benchmark.removesuffix(".toml")
    if name not in specs:
        raise UserError(f'There is no bundled spec "{name}". {suggest(name, specs)}')
    target = Path(specs[name].name)
    if target.exists():
        raise UserError(f"{target} already exists. Move it, or run this in another folder.")
    target.write_bytes(specs[name].read_bytes())
    print(f"Wrote {target}. To run it: oodbench run {target}")


@app.command()
def schema(files: PluginOption = None) -> None:
    """Print a JSON Schema of the spec, with the installed plugins' settings, for editors."""
    from oodbench.spec.schema import spec_schema

    load_plugin_files(files)
    print(json.dumps(spec_schema(), indent=1))
