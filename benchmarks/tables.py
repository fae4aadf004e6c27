"""Compare a study of your own table with gradient boosting on the very same rows.

    oodbench init --from visits.csv && oodbench run visits.toml
    python benchmarks/tables.py runs/visits [more studies]

For each ERM trial, scikit-learn's HistGradientBoosting is fitted with its defaults on the trial's
training rows, and scored on its test rows. Scores are accuracy, or root mean squared error.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from oodbench.api import Rows
from oodbench.engine.workload import load_workload
from oodbench.spec.trial import TrialSpec
from oodbench.store import query

MOST_CATEGORIES = 255  # that it takes as such


def boosted(spec: TrialSpec) -> tuple[bool, float]:
    """Return whether the task has classes, and the test's accuracy or mean squared error."""
    workload = load_workload(spec, Path())
    train, task = workload.train, workload.task
    test = Rows.concat([split.rows for split in workload.splits if split.role == "test"])
    x, new = (rows.inputs.read(rows.index).numpy() for rows in (train, test))
    varies = np.array([len(np.unique(column)) > 1 for column in x.T])
    categories = [
        kind == "category" and len(np.unique(column)) <= MOST_CATEGORIES
        for kind, column in zip(task.kinds, x.T, strict=True)
    ]
    kind = HistGradientBoostingClassifier if task.classes else HistGradientBoostingRegressor
    model = kind(categorical_features=np.array(categories)[varies], random_state=spec.seed)
    predicted = model.fit(x[:, varies], train.targets).predict(new[:, varies])
    scores = predicted == test.targets if task.classes else (predicted - test.targets) ** 2
    return bool(task.classes), scores.mean()


def compare(study: Path) -> dict[str, object]:
    checkpoints = query(
        study,
        """SELECT trial_id, cell_id, seed, params, held_out, step, val_score, ood_score
        FROM checkpoints JOIN trials USING (trial_id) JOIN cells USING (cell_id)
        WHERE trials.algorithm = 'erm' ORDER BY step""",
    )
    pairs = []
    for _, rows in checkpoints.groupby(["cell_id", "seed"]):
        first = rows.iloc[0]
        held_out, seed = tuple(first.held_out), int(first.seed)
        spec = TrialSpec.from_params(json.loads(first.params), held_out=held_out, seed=seed)
        classes, theirs = boosted(spec)
        chosen = rows.val_score.idxmax() if classes else rows.val_score.idxmin()
        pairs.append((rows.ood_score[chosen], theirs))
    ours, theirs = (100 * np.array(pairs) if classes else np.sqrt(pairs)).mean(0)
    return {
        "study": study.name,
        "score": "accuracy" if classes else "rmse",
        "runs": len(pairs),
        "oodbench": ours,
        "boosting": theirs,
        "gain": f"{ours - theirs:+.1f} points" if classes else f"{1 - ours / theirs:+.1%}",
    }


if __name__ == "__main__":
    table = pd.DataFrame([compare(Path(study)) for study in sys.argv[1:]])
    print(table.to_string(index=False, float_format="{:.4g}".format))
