"""What people call the training, validation and test parts of their data."""

import re

from oodbench.api import Role

ROLES: tuple[Role, ...] = ("train", "val", "test")
SPELLINGS: dict[str, Role] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "crossval"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


def role_of(name: str) -> Role | None:
    """Return what a file or folder such as `Training`, `val` or `test_set` is for."""
    roles = {SPELLINGS.get(word) for word in re.split("[^a-z]+", name.lower())} - {None}
    return roles.pop() if len(roles) == 1 else None
