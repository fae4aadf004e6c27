"""The default and the range of a setting that the spec leaves out.

Each of these overrides the one before: the class, the model's regime, the dataset's protocol, and
a named space.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from oodbench.plugin.settings import NamedSpace, Regime, Search, Steps, Under
from oodbench.search import Range

DECADES = 4
"""How far a search may move past an end of a log range."""

Allowed = Callable[[float], bool]


@dataclass(frozen=True)
class Prior:
    default: Any
    search: Search | None
    unit: int = 1
    """What the default and the range's integers are multiples of."""

    def under(self, markers: Iterable[Under], domains: int) -> "Prior":
        prior = self
        for marker in markers:
            unit = domains if marker.per_domain else 1
            if marker.default is not ...:
                default = marker.default * unit if marker.per_domain else marker.default
                prior = replace(prior, default=default)
            if marker.search is not ...:
                prior = replace(prior, search=_times(marker.search, unit), unit=unit)
        return prior

    def around(self, default: Any, allowed: Allowed) -> "Prior":
        """Take a protocol's default. A log range that misses it slides half a decade past it."""
        search = self.search
        if not search or not search.log or isinstance(search.high, Steps) or not default:
            return replace(self, default=default)
        inside = min(max(default, search.low), search.high)
        if inside != default and isinstance(default, float):
            shift = default / inside * math.sqrt(10) ** (1 if default > inside else -1)
            ends = (_rounded(end * shift) for end in (search.low, search.high))
            low, high = (end if allowed(end) else default for end in ends)
            search = Search(min(low, default), max(high, default), log=True)
        return replace(self, default=default, search=search)


@dataclass(frozen=True)
class Situation:
    """What decides which of a setting's `Under` markers apply."""

    dataset: str = ""
    regime: Regime | None = None
    space: NamedSpace | None = None
    domains: int = 0
    """The training domains, if the protocol counts its batch by them."""

    def markers(self, metadata: Iterable[Any], *when: str | None) -> Iterator[Under]:
        for marker in metadata:
            if (
                isinstance(marker, Under)
                and not set(when).isdisjoint(marker.when)
                and (marker.on is None or self.dataset in marker.on)
                and self.dataset not in marker.but
                and (self.domains or not marker.per_domain)
            ):
                yield marker


def reach(search: Search, side: int, allowed: Allowed) -> float | None:
    """Return how far past one end, −1 or 1, a range of reals may move, or None if it may not.

    That is as far as the setting allows, up to `DECADES` on a log scale and one stride on another.
    There it never crosses 0 or 1, which bound many settings that do not say so.
    """
    if search.choices is not None or isinstance(search.high, Steps):
        return None
    span = Range(search.low, search.high, search.log, complement=search.complement)
    end, limit = span.high if side > 0 else span.low, None
    for strides in range(1, DECADES + 1 if span.log else 2):
        beyond = _rounded(span.unscaled(span.scaled(end) + side * strides * span.stride()))
        low, high = sorted((end, beyond))
        crosses = not span.log and any(low <= bound <= high for bound in (0, 1))
        if crosses or not allowed(beyond):
            break
        limit = beyond
    return limit


def _times(search: Search | None, unit: int) -> Search | None:
    if search is None or unit == 1 or isinstance(search.high, Steps):
        return search
    if search.choices is not None:
        return Search(choices=[choice * unit for choice in search.choices])
    return replace(search, low=search.low * unit, high=search.high * unit)


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
