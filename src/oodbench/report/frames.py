"""A study's tables as data frames, for notebooks. Reached as `oodbench.load`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from oodbench.report.tables import make_table
from oodbench.report.view import Options, View
from oodbench.store import find_study
from oodbench.store.sql import run_sql
from oodbench.util.errors import UserError, suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class StudyFrames:
    """Each call reads the study afresh and holds no lock, so it can follow a running study.

    Keyword options are those of `oodbench report`: `select="oracle"`, `optimizer=["sgd"]`, ...
    """

    folder: Path

    def table(self, name: str = "best", **options: Any) -> pd.DataFrame:
        """Return what `oodbench report --table NAME --format json` prints."""
        return make_table(self._view(options), name).data

    def plot_data(self, name: str, **options: Any) -> pd.DataFrame:
        """Return the data behind `oodbench report --plot NAME`."""
        from oodbench.report.files import plot_data
        from oodbench.report.plots import make_plot

        view = self._view(options)
        return plot_data(view, make_plot(view, name))

    def figure(self, name: str, **options: Any) -> "Figure":
        """Return a plot as a matplotlib figure."""
        from oodbench.report.plots import make_plot

        return make_plot(self._view(options), name).figure

    def trials(self, **options: Any) -> pd.DataFrame:
        """Return every trial, with a column per setting and the scores that its rule selects."""
        view = self._view(options)
        trials = view.results.trials.drop(columns=["params", "position", "data_point"])
        scores = view.points[["step", "val_score", "id_score", "ood_score", "train_score"]]
        return trials.join(scores).join(pd.DataFrame(view.results.settings))

    def sql(self, query: str) -> pd.DataFrame:
        """Return the result of a read-only query on the store."""
        return run_sql(self.folder, query)

    def _view(self, options: dict[str, Any]) -> View:
        known = [field.name for field in fields(Options)]
        for name in options.keys() - known:
            raise UserError(f'There is no option "{name}". {suggest(name, known)}')
        return View.load(self.folder, Options(**options))


def load(folder: str | Path | None = None) -> StudyFrames:
    """Open the study in `folder`, or else the newest under `runs/`."""
    return StudyFrames(find_study(None if folder is None else Path(folder)))
