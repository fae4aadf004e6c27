"""Guessing the settings for a table that nobody has described, for `oodbench init --from`."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oodbench.api import UserError
from oodbench.api.tables import Layout, column_names, find_column, read_chunks, read_table
from oodbench.builtin.datasets.roles import ROLES, SPELLINGS
from oodbench.builtin.datasets.table.columns import Kind, guess_kind, looks_numeric
from oodbench.builtin.datasets.table.contents import LeakError, read_contents
from oodbench.builtin.datasets.table.dataset import Table
from oodbench.builtin.datasets.table.inputs import has_identifiers_name, is_identifier
from oodbench.builtin.datasets.table.labels import read_entities
from oodbench.builtin.datasets.table.settings import listed
from oodbench.builtin.datasets.table.sheets import Sheets
from oodbench.builtin.datasets.table.targets import FEW_CLASSES

Ask = Callable[[str, str, Sequence[str], str | None], str]
"""Takes a setting, a question, the choices and any guess, and returns one of the choices."""

_TARGETS = (
    "target|label|class|outcome|response",
    r"(.*_)?(target|label|outcome)(_.*)?",
    r"((is|has)_)?(churn|default|fraud|readmi|surviv|died|dead|death|diagnos|sentiment).*",
    r"((sale|avg|total)_)?(price|salary|wage)(_per_.*)?",
    "y",
)
_DOMAINS = (
    "domain|env|environment",
    r"(.*_)?(site|hospital|cent(er|re)|clinic|facility)(_?(id|name|code))?",
    r"(lab|source|cohort|batch|device|scanner|origin|island)(_?(id|name|code))?",
    r"(country|region|state|city|location|school|store|branch)(_?(id|name|code))?",
)
_ROLE_KEYS = ("target", "domain", "split", "time", "entity", "ignore")
_MOST_DOMAINS = 100
_FEWEST_ROWS = 10  # of the usual domain


@dataclass(frozen=True)
class Guess:
    value: Any
    why: str = ""
    """Empty for what the user gave."""


def guess_table(paths: Sequence[Path], given: Mapping[str, Any], ask: Ask) -> dict[str, Guess]:
    """Return the settings of a `table` that can be read. Those `given` stay as they are."""
    given = {key: tuple(v) if isinstance(v, list) else v for key, v in given.items()}
    frame, guesses = _read(paths[0], given)
    guesses |= {key: Guess(value) for key, value in given.items()}
    categories = given.get("categories", ())
    blank = Table.model_construct(path=paths[0], target="", categories=categories)
    sheets = Sheets(paths[:1], [frame]).without([str(v) for v in listed(given.get("missing"))])
    kinds = {name: guess_kind(sheets, name, blank) for name in sheets.plain_columns}

    def settings() -> dict[str, Any]:
        return {key: guess.value for key, guess in guesses.items()}

    def unused() -> dict[str, Kind]:
        named = (name for key in _ROLE_KEYS for name in listed(settings().get(key)))
        taken = {find_column(kinds, str(name)) for name in named}
        return {name: kind for name, kind in kinds.items() if name not in taken}

    if "target" not in given:
        guesses["target"] = _target(sheets, unused(), ask)
    target = str(guesses["target"].value)
    column_names(paths[0], list(frame), [target])  # says if there is no such column
    files, test = _with_test_file(paths, target, _layout(settings()))
    guesses = {"path": Guess(files[0] if len(files) == 1 else files)} | guesses
    if not given.keys() & {"domain", "split", "time", "test_path"}:
        if test:
            guesses["test_path"] = Guess(test, "by its name")
        elif len(files) == 1:
            guesses |= _test_rows(sheets, unused(), ask)
    if "entity" not in given and "time" not in guesses:
        guesses |= _entity(sheets, list(unused()), settings())
    if "problem" not in given:
        guesses |= _problem(target, sheets.values(target))
    try:
        read_contents(Table(**settings()))
    except LeakError as leak:
        ignored = (*listed(given.get("ignore")), *leak.columns)
        guesses["ignore"] = Guess(ignored, f'"{leak.columns[0]}" alone gives the target away')
    return guesses


def _target(sheets: Sheets, kinds: Mapping[str, Kind], ask: Ask) -> Guess:
    choices = [
        name
        for name, kind in kinds.items()
        if kind in ("number", "boolean", "category")
        and (cells := sheets.values(name)).nunique() > 1
        and len(cells) > len(sheets.sample) / 2
        and not is_identifier(sheets, name, kind)
        and not _is_split(sheets, name)
    ]
    guess = _by_name(choices, _TARGETS)
    if not guess and (rest := [name for name in choices if not _by_name([name], _DOMAINS)]):
        guess = Guess(rest[-1], "it is the last column that could be one")
    return _confirm("target", "Which column is to be predicted?", choices, guess, ask)


def _problem(target: str, cells: pd.Series) -> dict[str, Guess]:
    """Whole numbers may be classes or amounts."""
    if (count := cells.nunique()) <= 2 or not cells.str.fullmatch(r"-?\d+(\.0+)?").all():
        return {}
    classes = count <= FEW_CLASSES or _by_name([target], [r"(.*_)?(label|class)(_.*)?"])
    problem, other = ("classification", "regression")[:: 1 if classes else -1]
    return {"problem": Guess(problem, f'it has {count:,} whole numbers. Or "{other}"')}


def _read(path: Path, given: Mapping[str, Any]) -> tuple[pd.DataFrame, dict[str, Guess]]:
    """Return the file's rows, and guesses at how it is written."""
    frame, how = read_table(path, (), _layout(given)), {}
    if sheet := frame.attrs.get("sheet"):
        how["sheet"] = Guess(sheet, "it is the longest")
    if "columns" in given or frame.attrs["format"] not in ("delimited", "workbook"):
        return frame, how
    top = Sheets([path], [frame[:100]])
    numeric = [name for name in frame if looks_numeric(top.values(name)).mean() > 0.5]
    names = pd.Series([re.sub(r" \(column \d+\)$", "", name) for name in numeric], dtype=str)
    steps = set(np.diff(pd.to_numeric(names, errors="coerce")))
    # Years, or pandas' own 0, 1, 2, are names.
    if numeric and looks_numeric(names).mean() > 0.7 and steps != {1}:
        columns = [f"column_{number + 1}" for number in range(frame.attrs["width"])]
        how["columns"] = Guess(columns, "the first row holds numbers, and so is no header")
        frame = read_table(path, (), _layout({**given, "columns": columns}))
    return frame, how


def _with_test_file(
    paths: Sequence[Path], target: str, layout: Layout
) -> tuple[list[Path], Path | None]:
    """Return the files to train on, and one that is named as their test and has targets."""
    for path in paths:
        test = path.with_name(re.sub("train(ing)?", "test", path.name))
        if test != path and test.is_file():
            with suppress(UserError):
                if next(read_chunks(test, [target], layout))[target].nunique() > 1:
                    return [path], test
            return [path], None
    return list(paths), None


def _test_rows(sheets: Sheets, kinds: Mapping[str, Kind], ask: Ask) -> dict[str, Guess]:
    for name in (name for name in kinds if _is_split(sheets, name)):
        return {"split": Guess(name, "it holds train and test")}
    sample = sheets.sample
    counts = {name: sample.values(name).value_counts() for name in kinds}
    sizes = {name: size for name, size in counts.items() if size.sum() > 0.9 * len(sample)}
    domains = [
        name
        for name, size in sizes.items()
        if 2 <= len(size) <= _MOST_DOMAINS and size.median() >= _FEWEST_ROWS
    ]
    times = [name for name in sizes if kinds[name] == "date" or name.lower() == "year"]
    times = [name for name in times if len(sizes[name]) > 2]
    guess = _by_name(domains, _DOMAINS)
    if not guess and times:
        guess = Guess(times[0], "it holds dates, and no column is named like a domain")
    if not guess and (few := [n for n in domains if kinds[n] == "category" and len(sizes[n]) > 2]):
        evenest = max(few, key=lambda name: sizes[name].min())
        guess = Guess(evenest, "it has a few values, with many rows each")
    question = "Which column tells domains apart, such as sites, or else holds dates?"
    chosen = _confirm("domain", question, list(dict.fromkeys(domains + times)), guess, ask)
    return {"time" if chosen.value in times else "domain": chosen}


def _entity(sheets: Sheets, names: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Guess]:
    """An entity that is in most domains would leave nothing to train on."""
    divider = settings.get("domain") or settings.get("split")
    for name in filter(has_identifiers_name, names):
        entity = read_entities(sheets, name)
        if not 20 < (count := len(np.unique(entity))) < 0.9 * len(sheets):
            continue
        if not divider or (sheets.text(divider).groupby(entity).nunique() > 1).mean() < 0.3:
            return {"entity": Guess(name, f"its {count:,} values repeat, and it is named like one")}
    return {}


def _confirm(key: str, question: str, choices: list[str], guess: Guess | None, ask: Ask) -> Guess:
    answer = ask(key, question, choices, guess.value if guess else None)
    if not guess or answer != guess.value:
        return Guess(answer)
    others = [name for name in choices if name != answer]
    return Guess(answer, guess.why + f". Or: {', '.join(others[:4])}" * bool(others))


def _by_name(names: Sequence[str], patterns: Sequence[str]) -> Guess | None:
    for pattern in patterns:
        for name in reversed(names):
            if re.fullmatch(pattern, re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()):
                return Guess(name, "by its name")
    return None


def _is_split(sheets: Sheets, name: str) -> bool:
    roles = {SPELLINGS.get(role, role) for role in sheets.sample.text(name).str.lower().unique()}
    return {"train", "test"} <= roles <= set(ROLES)


def _layout(settings: Mapping[str, Any]) -> Layout:
    return Layout(settings.get("columns", ()), settings.get("sheet"), settings.get("encoding"))
