"""`oodbench check`."""

from typing import Annotated

import typer

from oodbench.cli.options import (
    DataOption,
    PluginOption,
    data_folder,
    load_plugin_files,
    plugin_names,
)
from oodbench.util.errors import UserError

app = typer.Typer()


@app.command()
def check(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A plugin's name.", autocompletion=lambda: plugin_names()
        ),
    ],
    data: DataOption = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Give it a setting, as in path=rows.csv."),
    ] = None,
    files: PluginOption = None,
) -> None:
    """Test a plugin: it learns, repeats, resumes, and each setting has an effect."""
    from oodbench.plugin import registry
    from oodbench.spec.file import with_overrides

    load_plugin_files(files)
    entries, settings = registry.find_any(name), with_overrides({}, overrides or ())

    from oodbench.testing import findings

    failed = []
    for entry in entries:
        fields = registry.load(entry.kind, name).model_fields
        if needed := [key for key, f in fields.items() if f.is_required() and key not in settings]:
            options = " ".join(f"--set {key}=VALUE" for key in needed)
            raise UserError(f'"{name}" needs {options}. See: oodbench show {name}')
        print(f"{name} ({entry.kind}, from {entry.package})", flush=True)
        for finding in findings(entry.kind, name, settings, data_folder(data)):
            print(finding, flush=True)
            failed += [finding.check] if finding.status == "fail" else []
    if failed:
        raise UserError(f'"{name}" failed: {"; ".join(failed)}.')
