import pytest
import torch
from oodbench_template.algorithm import RiskGap

from oodbench.api import Batch, Outputs, Regression
from oodbench.testing import assert_conforms


@pytest.mark.parametrize(
    "name", ["example-dataset", "example-model", "example-optimizer", "example-algorithm"]
)
def test_the_plugin_conforms(name):
    assert_conforms(name)


def test_the_penalty_is_the_gap_between_the_extreme_risks():
    predictions = torch.tensor([[1.0], [3.0], [2.0], [1.0]])  # squared errors of 1, 9, 4 and 1
    batch = Batch(None, torch.zeros(4), env=torch.tensor([0, 0, 1, 2]), env_ids=torch.arange(3))
    out = Outputs(Regression(shape=(1,)), predictions, predictions, batch.y)

    assert RiskGap().penalty(out, batch) == 5 - 1
