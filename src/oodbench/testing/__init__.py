"""The conformance suite behind `oodbench check`, for use from pytest."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oodbench.plugin import registry
from oodbench.testing.datasets import check_dataset
from oodbench.testing.findings import Finding
from oodbench.testing.methods import check_method
from oodbench.testing.subject import Subject
from oodbench.testing.trials import sandbox

__all__ = ["Finding", "assert_conforms", "check", "findings"]


def findings(
    kind: str, name: str, settings: Mapping[str, Any], data: Path | str
) -> Iterator[Finding]:
    """Check one plugin, and yield each finding as soon as it is known."""
    subject = Subject.resolve(kind, {**settings, "name": name})
    with sandbox():
        if kind == "dataset":
            yield from check_dataset(subject, Path(data).expanduser().resolve())
        else:
            yield from check_method(subject)


def check(
    name: str, settings: Mapping[str, Any] | None = None, data: Path | str = "."
) -> list[Finding]:
    """Check the installed plugin of this name. `data` is the folder that holds datasets.

    `settings` are as a spec would give them. Bad ones, or missing data, raise `UserError`.
    """
    kinds = [entry.kind for entry in registry.find_any(name)]
    return [finding for kind in kinds for finding in findings(kind, name, settings or {}, data)]


def assert_conforms(
    name: str, settings: Mapping[str, Any] | None = None, data: Path | str = "."
) -> None:
    """Raise `AssertionError`, with every finding, if the plugin fails a check."""
    __tracebackhide__ = True
    found = check(name, settings, data)
    if any(finding.status == "fail" for finding in found):
        raise AssertionError("\n".join([f'"{name}" does not conform:', *map(str, found)]))
