"""The tables of the two checks of a study: soundness and early stopping."""

import textwrap
from dataclasses import replace

import pandas as pd

from oodbench.analysis import progress
from oodbench.analysis.soundness import soundness as run_checks
from oodbench.report.formats import printed
from oodbench.report.tables import Table, intervals, labelled, scores, units
from oodbench.report.tables.caveats import data_notes
from oodbench.report.view import NothingToShowError, View


class Checklist(Table):
    """A table of sentences, which a terminal shows as a list."""

    def write(self, format: str) -> str:
        if format != "text":
            return super().write(format)
        [(title, frame)] = self.shown.items()
        (_, *rows), _ = printed(frame)
        lines = [title, ""]
        for check, verdict, evidence, advice in rows:
            head = f"{verdict.upper() if verdict == 'fail' else verdict}  {check:<20}"
            for text, lead in ((evidence, head), (advice and f"What to do: {advice}", "")):
                lines += textwrap.wrap(
                    text,
                    100,
                    initial_indent=lead.ljust(len(head)),
                    subsequent_indent=" " * len(head),
                    break_on_hyphens=False,
                )
        return "\n".join([*lines, "", *self.notes])


def soundness(view: View) -> Table:
    data = run_checks(view.as_scored)
    shown = data.drop(columns="findings").rename(columns={"advice": "what to do"})
    tally = data.verdict.value_counts()
    title = "Soundness: " + ", ".join(
        f"{tally.get(verdict, 0)} {word}"
        for verdict, word in (("fail", "failed"), ("pass", "passed"), ("skip", "skipped"))
    )
    return Checklist(data.assign(select=view.rule.name), {title: shown}, view.notes())


def notes(view: View) -> Table:
    data = data_notes(view)
    if data.empty:
        raise NothingToShowError("Nothing was noted about the study's data or cells.")
    return labelled(view, "Notes", data, {"kind": data.kind, "note": data.message}, [])


def stopping_trials(view: View) -> tuple[View, pd.DataFrame]:
    """Return the view under the `id` rule, which early stopping is, and its trials' gains."""
    if view.options.select not in (None, "id"):
        raise NothingToShowError(
            "Early stopping sets the id rule's checkpoint against the last. Leave out --select."
        )
    if view.rule.name != "id":
        view = View.of(view.as_scored.results, replace(view.options, select="id"))
    trials = progress.stopping(view.results, view.scored())
    if trials.empty:
        raise view.nothing("Early stopping needs trials with several validated checkpoints.")
    return view, trials


def early_stopping(view: View) -> Table:
    view, trials = stopping_trials(view)
    data = progress.stopping_summary(trials)
    columns = {
        "trials": data.trials,
        "best at (%)": [f"{100 * share:.0f}" for share in data.stop_median],
        "quartiles": [
            f"[{100 * a:.0f}, {100 * b:.0f}]"
            for a, b in zip(data.stop_q1, data.stop_q3, strict=True)
        ],
        "before the end": [f"{share:.0%}" for share in data.stopped_early],
        "ΔID": scores(data, "delta_id", sign="+", unit="id_unit"),
        "ΔOOD": scores(data, "delta_ood", sign="+"),
        "95% interval": intervals(data, "delta_ood_low", "delta_ood_high"),
    }
    notes = [
        *view.notes(trials),
        f'{units(view)} "Best at" is the median position of the best validation checkpoint, as a '
        "share of training. Δ is the score there minus the last one, as a mean over trials.",
        "ΔID is the best of many checkpoints, which are not independent samples, so it flatters. "
        "The interval of ΔOOD is over seeds.",
    ]
    return labelled(view, "Early stopping", data, columns, notes)
