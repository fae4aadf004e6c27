"""Comparing what a cell was with what it would become."""

import json


def describe_changes(then: str, now: str, shared_keys_only: bool = False) -> str:
    """Return an indented line for each key in which two JSON definitions differ."""
    old, new = json.loads(then), json.loads(now)
    keys = old.keys() & new.keys() if shared_keys_only else old.keys() | new.keys()
    return "".join(
        f"    {key}: was {json.dumps(old.get(key))}, is {json.dumps(new.get(key))}\n"
        for key in sorted(keys)
        if old.get(key) != new.get(key)
    )
