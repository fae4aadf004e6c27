"""Which domains each cell of a dataset holds out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oodbench.util.errors import UserError, suggest


class HeldOut(NamedTuple):
    domains: tuple[str, ...]
    auxiliary: bool = False
    """Whether it serves only the leave-one-out rule."""


def held_out(
    test: Any, domains: Sequence[str], with_pairs: bool, where: str, admit: Callable[[int], None]
) -> list[HeldOut]:
    """Read an entry's `test`. `admit` is told the least count of cells before they are made."""
    if with_pairs and len(domains) < 3:
        raise UserError(f'{where}: select = "leave-one-out" needs three or more domains.')
    if not domains:
        if test not in ("each", "test", ["test"], []):
            raise UserError(f"{where}.test: this dataset's test set is fixed, so leave it out.")
        return [HeldOut(())]
    places = {domain: place for place, domain in enumerate(domains)}
    items = domains if test == "each" else test if isinstance(test, list) else [test]
    sets = dict.fromkeys(_in_order(item, places, f"{where}.test") for item in items)
    if not sets or len(sets) < len(items):
        raise UserError(f"{where}.test must name one or more domains, each once.")
    singles = [held[0] for held in sets if with_pairs and len(held) == 1]
    admit(max(len(sets), len(singles) * (len(domains) - 1) // 2))
    pairs = dict.fromkeys(
        _in_order([one, other], places, where)
        for one in singles
        for other in domains
        if other != one
    )
    return [*map(HeldOut, sets), *(HeldOut(pair, True) for pair in pairs if pair not in sets)]


def _in_order(item: Any, places: Mapping[str, int], where: str) -> tuple[str, ...]:
    names = {str(name) for name in (item if isinstance(item, list) else [item])}
    for name in sorted(names):
        if name not in places:
            raise UserError(f'{where}: there is no domain "{name}". {suggest(name, places)}')
    if not 0 < len(names) < len(places):
        raise UserError(f"{where} must hold out a domain and leave one to train on.")
    return tuple(sorted(names, key=places.__getitem__))
