"""Whose a source file is, by where it lies."""

import sysconfig
from pathlib import Path

OODBENCH = Path(__file__).parents[1]

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_edited_in_place(file: Path | str) -> bool:
    """Tell whether no installer put a file there, so that no version number follows its edits."""
    path = Path(file)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.is_absolute() and not installed and not path.is_relative_to(_STANDARD_LIBRARY)


def is_users_own(file: Path | str) -> bool:
    return is_edited_in_place(file) and not Path(file).is_relative_to(OODBENCH)
