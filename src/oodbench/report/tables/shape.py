"""Tables of how OOD scores depend on ID scores."""

from oodbench.analysis import shape
from oodbench.analysis.labels import count
from oodbench.report.tables import MISSING, Table, figure, intervals, labelled, scores
from oodbench.report.view import View
from oodbench.store.results import find_label


def fits(view: View) -> Table:
    points, baseline = view.accuracies, view.options.baseline
    if baseline is not None:
        optimizers = points.optimizer.unique().tolist()
        # A baseline of another kind is the ranking's.
        theirs = baseline.casefold() not in map(str.casefold, optimizers) and view.contests
        baseline = None if theirs else find_label("optimizer", baseline, optimizers)
    data = shape.fits(points, baseline)
    columns = {
        "trials": data.trials,
        "slope": [figure(value, ".4f") for value in data.slope],
        "intercept": [figure(value, ".4f") for value in data.intercept],
        "R²": [figure(value, ".4f") for value in data.r2],
        "effective robustness": scores(data, "effective_robustness", sign="+"),
        "95% interval": intervals(data, "low", "high"),
    }
    basis = "all trials of the panel" if baseline is None else f"the trials of {baseline}"
    notes = [
        *view.notes(points),
        "Least squares of probit(OOD) on probit(ID), a point per trial. Effective robustness is "
        f"the mean OOD accuracy above the line of {basis}, in points; its interval is over seeds.",
        *clipping(view),
        *view.dependence(),
    ]
    return labelled(view, "Probit fits", data, columns, notes)


def clipping(view: View) -> list[str]:
    """Say how many trials the probit transform had to move."""
    n = view.accuracies.clipped.sum()
    return (
        [f"Scores of 0 or 1 are moved half an example inwards ({count(n, 'trial')})."] if n else []
    )


def returns(view: View) -> Table:
    points = view.scored(filtered=True)
    data = shape.returns(shape.with_probits(points, view.results.splits))
    columns = {
        "trials": data.trials,
        "on linear axes": data.returns,
        "curvature": [figure(value, "+.3g") for value in data.curvature],
        "95% interval": intervals(data, "curvature_low", "curvature_high", "+.3g"),
        "Spearman": [figure(value, "+.2f") for value in data.spearman],
        "its interval": intervals(data, "spearman_low", "spearman_high", "+.2f"),
    }
    if "probit_returns" in data:
        columns["on probit axes"] = data.probit_returns.fillna(MISSING)
    notes = [
        *view.notes(points),
        "Curvature is c in OOD = a + b ID + c ID², over trials above chance, with a bootstrap "
        'interval. "Linear" means that no curvature is clear. Under '
        f"{shape.MIN_TRIALS} trials, the type is undetermined.",
        "Accuracies that lie on a line on probit axes, as is usual, curve on linear ones.",
        *(f"{note} The intervals may be too narrow." for note in view.dependence()),
    ]
    return labelled(view, "Returns on ID score", data, columns, notes)
