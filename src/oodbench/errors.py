"""Errors that are reported as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can put right. The message says where, what and how."""


def suggest(word: str, names: Iterable[str]) -> str:
    """Return a sentence naming the nearest valid name, or all of them if none is near."""
    by_lower = {name.lower(): name for name in names}
    if near := get_close_matches(word.lower(), by_lower, n=1):
        return f'Did you mean "{by_lower[near[0]]}"?'
    if not by_lower:
        return "There are none to choose from."
    return f"Choose from: {', '.join(by_lower.values())}."
