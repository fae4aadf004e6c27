"""Writing a first spec for a user's own table or images."""

import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
import typer
from pydantic import ValidationError

from oodbench.api import Dataset
from oodbench.builtin.datasets.folders.layout import guess_layout
from oodbench.builtin.datasets.image_folder import ImageFolder
from oodbench.builtin.datasets.table.contents import read_contents
from oodbench.builtin.datasets.table.dataset import Table
from oodbench.builtin.datasets.table.guessing import Guess, guess_table
from oodbench.report.formats import printable
from oodbench.util.errors import UserError, suggest
from oodbench.util.tomlfile import reason

_TABLES = {".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls", ".ods"}
_MOST_TESTS = 5  # held-out domains

_TOP = """\
seeds = [0, 1, 2]  # more seeds tell smaller gaps apart
search.name = "none"  # default settings; "smac" tunes each algorithm with equal effort
optimizers = [{ name = "adam" }]
"""
_RIVALS = """\
algorithms = [{ name = "erm" }, { name = "groupdro" }, { name = "vrex" }]  # oodbench plugins

[compare]
between = "algorithm"
baseline = "erm"
"""
_ALONE = """\
algorithms = [{ name = "erm" }]  # most others need two training domains: oodbench plugins
"""


def starter_spec(source: Path, given: Mapping[str, Any], folder: Path) -> tuple[str, list[str]]:
    """Return the text of a spec that is to be saved in `folder`, and what to tell its user."""
    tables = _tables(source)
    kind: type[Dataset] = Table if tables else ImageFolder
    for key in given.keys() - (kind.model_fields.keys() - {"path"}):
        raise UserError(f'{source} has no setting "{key}". {suggest(key, kind.model_fields)}')
    try:
        guesses = guess_table(tables, given, _ask) if tables else _guess_images(source, given)
        dataset = kind(**{key: guess.value for key, guess in guesses.items()})
    except ValidationError as error:
        raise UserError(f"{source}: {reason(error)}.") from None
    task, domains = dataset.task(), dataset.domains()
    splits = list(dataset.prepare(folder, 0))
    if len(domains) > _MOST_TESTS:
        sizes = Counter(
            {split.domain: len(split.rows) for split in splits if split.role == "train"}
        )
        largest = [name for name, _ in sizes.most_common(3)]
        guesses["test"] = Guess(largest, f'the largest of {len(domains)} domains. Or "each"')
    facts = [*_inputs(dataset), *dataset.notes()]
    envs = {
        env for split in splits if split.role == "train" for env in set(split.rows.env.tolist())
    }

    lines = ["[[datasets]]", f'name = "{"table" if tables else "image-folder"}"']
    for key, guess in guesses.items():
        comment = f"  # guessed: {printable(guess.why)}" * bool(guess.why)
        value = getattr(dataset, key, guess.value)  # as the dataset took it: a path is one
        lines.append(f"{key} = {_toml(value, folder)}{comment}")
    if "score" not in guesses:
        other = "balanced_accuracy" if task.classes else "mae"
        lines.append(f'# score = "{other}"  # in place of {task.metric}')
    if task.modality != "vector":
        lines.append("model = { frozen = true }  # trains a head alone; with a GPU, remove this")
    for fact in facts:
        lines += textwrap.wrap(printable(fact), 100, initial_indent="# ", subsequent_indent="#   ")
    heading = f"# A study of {printable(source.name)}. For every setting: oodbench show "
    heading += "table\n" if tables else "image-folder\n"
    methods = _RIVALS if len(envs) - bool(domains) > 1 else _ALONE
    guessed = [
        f"Guessed {key} = {_toml(guess.value, folder)}: {guess.why}."
        for key, guess in guesses.items()
        if guess.why
    ]
    return f"{heading}{_TOP}{methods}\n" + "\n".join(lines) + "\n", guessed + facts


def _tables(source: Path) -> list[Path]:
    """Return the tables to study, or none for a folder of images."""
    if not source.is_dir():
        return [source]
    files = sorted(path for path in source.iterdir() if not path.name.startswith((".", "~")))
    tables = [path for path in files if _TABLES & set(map(str.lower, path.suffixes[-2:]))]
    return [] if {"domain", "split"} & set(guess_layout(source).split("/")) else tables


def _guess_images(source: Path, given: Mapping[str, Any]) -> dict[str, Guess]:
    layout = guess_layout(source)
    why = "what each level of folders is"
    if not {"domain", "split"} & set(layout.split("/")):
        why = "there are no domains, so the test is a random share and measures no shift"
    stated = {key: Guess(value) for key, value in given.items()}
    return {"path": Guess(source), "layout": Guess(layout, why)} | stated


def _ask(key: str, question: str, choices: Sequence[str], guess: str | None) -> str:
    """Ask a person at a terminal. Otherwise take the guess, or say which option answers."""
    listing = f"Choose from: {', '.join(choices)}." if choices else "No column seems to."
    if not (sys.stdin.isatty() and choices):
        if guess is None:
            others = ", or give --set time=COLUMN or --set test_path=FILE" * (key == "domain")
            raise UserError(f"{question} Name it with --{key}{others}.\n  {listing}")
        return guess
    print(listing)
    while (answer := typer.prompt(question, guess)) not in choices:
        print(suggest(answer, choices))
    return answer


def _inputs(dataset: Dataset) -> Iterator[str]:
    by_kind: dict[str, list[str]] = {}
    for column in read_contents(dataset).columns if isinstance(dataset, Table) else ():
        by_kind.setdefault(column.kind, []).append(column.name)
    for kind, names in by_kind.items():
        more = f" and {len(names) - 12:,} more" * (len(names) > 12)
        yield f"{kind.capitalize()} inputs: {', '.join(names[:12])}{more}."


def _toml(value: Any, folder: Path) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_toml(item, folder) for item in value)}]"
    if isinstance(value, Path):
        value = os.path.relpath(value.resolve(), folder.resolve())
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip()
