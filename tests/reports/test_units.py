"""The note that says which metric a table's scores are."""

import pytest
from reports.studies import build, trial

from oodbench.report.tables import units
from oodbench.report.view import Options, View


@pytest.mark.parametrize(
    ("metric", "note"),
    [
        ("accuracy", "Scores are accuracy, in percent."),
        (
            "worst_group_accuracy",
            "Scores are worst group accuracy, in percent. ID scores are accuracy.",
        ),
    ],
)
def test_an_id_score_of_another_metric_is_named(tmp_path, metric, note):
    folder = build(tmp_path, [trial(0.9, 0.5)], ood_metric=metric)
    assert units(View.load(folder, Options())) == note
