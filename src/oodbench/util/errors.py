"""Errors that are reported as one message, without a traceback."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can put right. The message says where, what and how."""


def one_line(error: Exception) -> str:
    """Return a library's message, short enough to quote in one of ours."""
    return " ".join(str(error).split())[:300]


def respelling(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the first name that is an earlier one but for case or spacing, and that one."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())
        if (earlier := seen.setdefault(plain, name)) != name:
            return name, earlier
    return None


def suggest(word: str, names: Iterable[str]) -> str:
    """Return a sentence naming the nearest valid name, or all of them if none is near."""
    by_lower = {name.lower(): name for name in names}
    if near := get_close_matches(word.lower(), by_lower, n=1):
        return f'Did you mean "{by_lower[near[0]]}"?'
    if not by_lower:
        return "There are none to choose from."
    return f"Choose from: {', '.join(by_lower.values())}."
