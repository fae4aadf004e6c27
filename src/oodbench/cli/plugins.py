"""`oodbench plugins` and `oodbench show`."""

import sys
from typing import Annotated

import typer

from oodbench.cli.options import PluginOption, load_plugin_files, plugin_names

app = typer.Typer()


@app.command()
def plugins(files: PluginOption = None) -> None:
    """List the installed datasets, models, optimizers, algorithms, searches and reports."""
    from oodbench.plugin import registry

    load_plugin_files(files)
    found = registry.catalogue()
    for kind, entries in found.entries.items():
        print(registry.PLURALS[kind].title())
        width = max(map(len, entries), default=0)
        for entry in entries.values():
            line = f"  {entry.name:<{width}}  {entry.package}"
            if moved := found.displaced.get((kind, entry.name)):
                line += f"  (keeps its name; the built-in one is {moved.name})"
            print(line)
    for problem in found.problems:
        print(f"warning: {problem}", file=sys.stderr)


@app.command()
def show(
    name: Annotated[
        str,
        typer.Argument(help='A plugin\'s name, or "train".', autocompletion=lambda: plugin_names()),
    ],
    files: PluginOption = None,
) -> None:
    """Show a plugin's settings, their defaults and their search ranges."""
    from oodbench.spec.describe import describe

    load_plugin_files(files)
    print(describe(name))
