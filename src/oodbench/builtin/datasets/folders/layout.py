"""What each level of a user's folders means, and the folders of images that follow from that."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from oodbench.api.images import subfolders
from oodbench.builtin.datasets.roles import role_of

LEVELS = ("domain", "class", "split", "*")

_SAMPLE = 64  # folders of one level


@dataclass(frozen=True)
class Leaf:
    """A folder whose images, at any depth, share a class, a domain and a split."""

    path: str = "."
    label: str = ""
    domain: str = ""
    split: str = ""


def leaves(root: Path, layout: str) -> list[Leaf]:
    """Return the folders at the end of a layout such as "domain/class", in the order of paths."""
    found = [Leaf()]
    for level in layout.split("/"):
        field = {"class": "label", "domain": "domain", "split": "split"}.get(level)
        found = [
            replace(leaf, path=str(Path(leaf.path, name)), **({field: name} if field else {}))
            for leaf in found
            for name in subfolders(root / leaf.path)
        ]
    return found


def guess_layout(root: Path) -> str:
    """Return the layout that the folders' names and nesting suggest, which may have no domain."""
    levels: list[str] = []
    parents, classes_at = [root], None
    while groups := [group for group in map(_children, parents) if group]:
        names = [folder.name for group in groups for folder in group]
        parents = [folder for group in groups for folder in group][:_SAMPLE]
        if len(names) == len(groups) and any(map(_children, parents)):
            levels.append("*")  # as an archive's top folder, or `images` in each domain
        elif _are_splits(set(names)):
            # Within domains they are pooled, as the seed splits each domain.
            levels.append("split" if classes_at is None else "*")
        elif classes_at is None:
            classes_at = len(levels)
            levels.append("class")
        else:
            # Classes recur from one domain to the next. Patients within classes do not.
            if len({name.casefold() for name in names}) < len(names) or len(groups) == 1:
                levels[classes_at], classes_at = "domain", len(levels)
                levels.append("class")
            break
    return "/".join(["class"] if classes_at is None else levels[: classes_at + 1])


def _children(folder: Path) -> list[Path]:
    return [folder / name for name in subfolders(folder)]


def _are_splits(names: Iterable[str]) -> bool:
    roles = [role_of(name) for name in names]
    return "train" in roles and None not in roles and len(set(roles)) == len(roles) > 1
