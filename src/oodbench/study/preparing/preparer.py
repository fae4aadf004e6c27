"""From a study's cells to their lanes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from oodbench.analysis.labels import count, some
from oodbench.data.checks import Note
from oodbench.engine.workload import forget_workloads
from oodbench.spec import Cell, PluginSpec
from oodbench.study.facts import Facts
from oodbench.study.lanes import Lane
from oodbench.study.preparing.data import DatasetFacts
from oodbench.study.preparing.methods import MethodChecks
from oodbench.study.pruning import HyperbandLane
from oodbench.util.errors import UserError
from oodbench.util.stalls import watched

_HELD_OUT_AT_ONCE = 100


def in_batches(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Split off the cells of all but each dataset's first held-out domains, to prepare later.

    Each held-out domain splits the whole dataset anew, so thousands would hold up the first trial.
    """
    places: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    batches = defaultdict(list)
    for cell in cells:
        own = places[cell.labels["dataset"]]
        batches[own.setdefault(cell.held_out, len(own)) // _HELD_OUT_AT_ONCE].append(cell)
    return list(batches.values())


class Preparer:
    """Says each thing that it notices once, however many seeds and cells it is asked for."""

    def __init__(self, raw: Path, say: Callable[[str], None]) -> None:
        self._raw, self._say = raw, say
        self._said: set[str] = set()
        self._applies: dict[str, bool] = {}  # by cell id
        self._notes: dict[tuple[str, str], tuple[Note, ...]] = {}  # by data id and held-out domain
        self.left_out: list[Note] = []

    def lanes(self, cells: Sequence[Cell], seeds: Sequence[int]) -> list[Lane]:
        """Fetch, check and cache all that these cells read. Some may be left out."""
        by_dataset: dict[PluginSpec, list[Cell]] = defaultdict(list)
        for cell in cells:
            by_dataset[cell.trial().dataset].append(cell)
        # Every missing dataset is found before hours go into preparing the others.
        for dataset in by_dataset:
            dataset.build().fetch(self._raw)
        facts: dict[tuple[str, int], Facts] = {}
        forget_workloads()
        for dataset, members in by_dataset.items():
            with self._preparing(members[0].labels["dataset"]):
                facts |= self._gather(dataset, members, seeds)
        forget_workloads()
        kept = [cell for cell in cells if self._applies[cell.id]]
        return [_lane(cell, seed, facts[cell.id, seed]) for cell in kept for seed in seeds]

    def notes(self, cell: Cell) -> tuple[Note, ...]:
        """Return those of its first seed, as other seeds' differ only in their counts."""
        return self._notes[cell.data_id, cell.labels["test_domain"]]

    def leaves_out(self, cell: Cell) -> bool:
        return not self._applies.get(cell.id, True)

    def refuse_if_none_applies(self) -> None:
        if self._applies and not any(self._applies.values()):
            reasons = "".join(f"\n  {note.message}" for note in self.left_out)
            raise UserError(f"No cell of this study is left to run.{reasons}")

    def _gather(
        self, dataset: PluginSpec, cells: Sequence[Cell], seeds: Sequence[int]
    ) -> dict[tuple[str, int], Facts]:
        known, methods = DatasetFacts(dataset, self._raw), MethodChecks(self._raw)
        facts = {}
        left_out: dict[tuple[str, str], list[Cell]] = defaultdict(list)
        for seed in seeds:
            for cell in cells:
                facts[cell.id, seed] = found = known.of(cell, seed)
                self._notes.setdefault((cell.data_id, cell.labels["test_domain"]), found.notes)
                if cell.id not in self._applies:
                    reason = methods.reason_to_leave_out(cell, seed, found)
                    self._applies[cell.id] = reason is None
                    if reason is not None:
                        left_out[cell.labels["algorithm"], reason].append(cell)
        label = cells[0].labels["dataset"]
        self._say_notes(label, [note for cell in cells for note in self.notes(cell)])
        for (algorithm, reason), members in left_out.items():
            where = some(dict.fromkeys(" / ".join([*c.labels.values()][1:3]) for c in members))
            cut = f'"{algorithm}" is left out of {count(len(members), "cell")} ({where})'
            self.left_out.append(Note("left-out", f"{label}: {cut}: {reason}"))
            self._say(self.left_out[-1].message)
        return facts

    def _say_notes(self, label: str, notes: Sequence[Note], most: int = 6) -> None:
        by_kind: dict[str, list[str]] = defaultdict(list)
        for note in notes:
            if (line := f"{label}: {note.message}") not in self._said:
                self._said.add(line)
                by_kind[note.kind].append(line)
        for lines in by_kind.values():
            rest = f"{label}: and {len(lines) - most:,} more such notes, which the report lists"
            for line in [*lines[:most], rest] if len(lines) > most + 1 else lines:
                self._say(line)

    @contextmanager
    def _preparing(self, label: str) -> Iterator[None]:
        self._say(f"Preparing {label}")
        try:
            with watched(f"Preparing {label}"):
                yield
        except UserError as error:
            raise UserError(f"{label}: {error}") from None
        except SystemExit as error:
            raise UserError(f"{label}: a plugin called sys.exit({error.code!r}).") from None


def _lane(cell: Cell, seed: int, facts: Facts) -> Lane:
    kind = HyperbandLane if cell.search.prunes and facts.space(cell) else Lane
    return kind(cell, seed, facts)
