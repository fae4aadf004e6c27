"""The plugin under test, at the settings that it was given."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from oodbench.plugin import registry
from oodbench.search import RandomSearch, Range, SearchSettings, count_points
from oodbench.spec import Cell
from oodbench.spec.entries import Resolver
from oodbench.util.errors import UserError
from oodbench.util.tomlfile import reason

Changes = Mapping[str, Any]
"""New values of settings, by dotted key."""


@dataclass(frozen=True)
class Subject:
    kind: str
    cell: Cell

    @classmethod
    def resolve(cls, kind: str, entry: Mapping[str, Any]) -> Self:
        """Validate an entry as a spec in the current folder would."""
        settings = Resolver(Path.cwd()).plugin(kind, dict(entry), entry["name"])
        keyed = {f"{kind}.{key}": setting for key, setting in settings.items()}
        subject = cls(kind, Cell({}, (), keyed, SearchSettings(name="random")))
        subject.build()
        return subject

    def settings(self, changes: Changes | None = None, steps: int | None = None) -> dict[str, Any]:
        """Return all its settings, for a trial of this many steps."""
        values = {f"{self.kind}.{key}": value for key, value in (changes or {}).items()}
        return self.cell.params(values, steps)[self.kind]

    def build(self, changes: Changes | None = None) -> Any:
        settings = self.settings(changes)
        try:
            return registry.build(self.kind, settings)
        except ValidationError as error:
            raise UserError(f"{settings['name']}: {reason(error)}.") from None

    def draws(self, count: int, steps: int) -> list[Changes]:
        """Return random points of its declared ranges."""
        space = self.cell.space(steps)
        search = RandomSearch(space, seed=0)
        points = (search.ask() for _ in range(int(min(count, count_points(space))) if space else 0))
        return [{key.partition(".")[2]: value for key, value in p.items()} for p in points]

    def mildest(self, steps: int) -> Changes:
        """Return the low end of each range of real numbers, such as a penalty's weight."""
        ranges = {k: r for k, r in self.cell.space(steps).items() if isinstance(r, Range)}
        return {key.partition(".")[2]: r.low for key, r in ranges.items() if not r.integer}
