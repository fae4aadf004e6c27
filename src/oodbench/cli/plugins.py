"""`oodbench plugins` and `oodbench show`."""

import sys
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def plugins() -> None:
    """List the installed datasets, models, optimizers and algorithms."""
    from oodbench import registry

    found = registry.catalogue()
    for kind, entries in found.entries.items():
        print(f"{kind.title()}s")
        width = max(map(len, entries), default=0)
        for entry in entries.values():
            print(f"  {entry.name:<{width}}  {entry.package}")
    for problem in found.problems:
        print(f"warning: {problem}", file=sys.stderr)


@app.command()
def show(name: Annotated[str, typer.Argument(help='A plugin\'s name, or "train".')]) -> None:
    """Show a plugin's settings, their defaults and their search ranges."""
    from oodbench.spec.describe import describe

    print(describe(name))
