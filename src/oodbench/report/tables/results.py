"""Tables of what each cell's search delivers."""

from dataclasses import replace

import pandas as pd

from oodbench.analysis import best as analysis
from oodbench.analysis.best import AVERAGE, ROW
from oodbench.analysis.labels import describe, groups, telling
from oodbench.analysis.selection import RULES, choose_checkpoints, is_accuracy
from oodbench.report.tables import (
    MISSING,
    Table,
    best_rows,
    labelled,
    scores,
    stamped,
    units,
    with_error,
)
from oodbench.report.tables.caveats import caveats, missing
from oodbench.report.view import View
from oodbench.store.results import LABELS, READING


def best(view: View) -> Table:
    data = analysis.best(view.results, view.winners, view.winners_by(RULES["test-max"]))
    columns = {
        "ID": scores(data, "id_score", unit="id_unit"),
        "OOD": scores(data, "ood_score", "ood_high"),
        "regret": scores(data, "regret"),
        "seeds": data.seeds,
        "trials": data.trials,
    }
    notes = [
        *view.notes(),
        f"{units(view)} {_spread(data)} Regret is the gap to test-max, which has seen the test "
        "domain.",
        *_about_id(view),
        *caveats(view),
    ]
    table = labelled(view, "OOD score of the selected model", data, columns, notes)
    column = table.shown[table.title].columns.get_loc("OOD")
    bold = {
        (row, column)
        for _, part in groups(table.data, ["dataset", "test_domain"])
        for row in part.index[best_rows(part, part.higher_is_better.iloc[0])]
    }
    return replace(table, bold={table.title: bold})


def rules(view: View) -> Table:
    ceilings = view.winners_by(RULES["test-max"])
    tables = {
        rule: analysis.best(view.results, view.winners_by(rule), ceilings)
        for rule in RULES.values()
    }
    columns = {
        rule.name + "*" * rule.sees_test: scores(table, "ood_score", "ood_high")
        for rule, table in tables.items()
        if table.seeds.any()
    }
    data = pd.concat(map(stamped, tables.values(), tables), ignore_index=True)
    notes = [f"* has seen the test domain. {units(view)} {_spread(data)}"]
    if absent := [rule.name for rule, table in tables.items() if not table.seeds.any()]:
        notes.append(f"The study lacks the runs or scores for: {', '.join(absent)}.")
    cells = tables[RULES["id"]]
    table = labelled(
        view, "OOD score by selection rule", cells, columns | {"trials": cells.trials}, notes
    )
    return replace(table, data=data)


def params(view: View) -> Table:
    winners, results = view.winners, view.results
    if winners.empty:
        raise view.nothing("No trial can be selected yet.")
    settings = [
        {key: results.settings[trial].get(key) for key in results.varied[cell]}
        for trial, cell in winners.cell_id.items()
    ]
    facts = ["seed", "trial_id", "number", "step", "id_score", "ood_score", *READING]
    data = winners[[*LABELS, *facts]].join(pd.DataFrame(settings, winners.index))
    columns = {
        "seed": data.seed,
        "trial": data.trial_id,
        "step": data.step,
        "ID": scores(data, "id_score", unit="id_unit"),
        "OOD": scores(data, "ood_score"),
        "settings": [", ".join(_setting_texts(row)) for row in settings],
    }
    again = "" if results.imported else " For a trial's model: oodbench export TRIAL"
    notes = [*view.notes(), units(view) + again]
    return labelled(view, "Winning settings", data, columns, notes + missing(view))


def _setting_texts(settings: dict[str, object]) -> list[str]:
    """Write settings as "lr=0.001", keeping a key's section only if its name needs it."""
    names = [key.rpartition(".")[2] for key in settings]
    return [
        f"{name if names.count(name) == 1 else key}="
        + (f"{value:.3g}" if isinstance(value, float) else str(value))
        for name, (key, value) in zip(names, settings.items(), strict=True)
    ]


def domainbed(view: View) -> Table:
    if view.results.imported:  # DomainBed's own rules also select before a penalty begins
        points = choose_checkpoints(view.results, view.rule, any_step=True)
        view = replace(view, points=points)
    data = analysis.domainbed(view.results, view.winners)
    average = data.test_domain == AVERAGE
    text = pd.Series(map(with_error, data.ood_score, data.ood_se, data.unit))
    data["text"] = text.mask(average, pd.Series(scores(data, "ood_score")))
    labels = [label for label in ROW if label in ("algorithm", *telling(view.results.cells))]
    rows = data.assign(row=[describe(row, labels) for _, row in data.iterrows()])
    shown = {
        dataset["dataset"]: _grid(part, "test_domain")
        for dataset, part in groups(rows, ["dataset"])
    }
    averages = rows.assign(text=text.mask(data.ood_score.isna(), MISSING))[
        average & is_accuracy(data) & ~data.unlabeled
    ]
    if averages.dataset.nunique() > 1:
        grid = _grid(averages, "dataset")
        means = averages.pivot(index="row", columns="dataset", values="ood_score")
        means = means.mean(axis=1, skipna=False)[grid.Algorithm].to_frame("ood_score")
        shown["Averages"] = grid.assign(**{AVERAGE: scores(means, "ood_score")})
    notes = [
        *view.notes(),
        f"{units(view)} ± is DomainBed's: the population standard deviation over seeds, divided by "
        "the root of their number.",
        *missing(view),
    ]
    table = Table(stamped(data, view.rule), shown, notes, "DomainBed's table")
    ups = data.groupby("dataset").higher_is_better.first()
    bold = {title: _best_of_columns(grid, ups.get(title, True)) for title, grid in shown.items()}
    return replace(table, for_paper=lambda: replace(table, bold=bold))


def _best_of_columns(grid: pd.DataFrame, higher_is_better: bool) -> set[tuple[int, int]]:
    """Judge by the digits that are printed, so that a tie is bold twice."""
    means = (pd.to_numeric(texts.str.split().str[0], errors="coerce") for _, texts in grid.items())
    return {
        (row, column)
        for column, values in enumerate(means)
        for row in best_rows(values.to_frame("ood_score"), higher_is_better)
        if column
    }


def _grid(rows: pd.DataFrame, across: str) -> pd.DataFrame:
    grid = rows.pivot(index="row", columns=across, values="text")
    grid = grid.loc[rows.row.unique(), rows[across].unique()].fillna(MISSING)
    return grid.rename_axis("Algorithm").reset_index()


def _spread(data: pd.DataFrame) -> str:
    if data.seeds.max() > 1:
        return "OOD is the mean over seeds ± its 95% interval, on these test rows."
    return "An error bar needs two seeds."


def _about_id(view: View) -> list[str]:
    """Say whether the ID score comes from the rows that selected the model."""
    winners = view.winners.dropna(subset=["id_score", "val_score"])
    if winners.cross_fitted.any():
        return [
            "ID is cross-fitted: each half of the validation rows scores what the other selects."
        ]
    cells = view.results.cells
    same_rows = any(one and one.get("val") == one.get("id") for one in cells.score_splits)
    flatters = same_rows or winners.id_score.equals(winners.val_score)
    if view.rule.score == "val_score" and len(winners) and flatters:
        return ["ID flatters: it is scored on the rows that selected the model."]
    return []
