"""The names of `oodbench.api`, which loads this module, and with it torch, on first use."""

from oodbench.api.network import Network, State
from oodbench.api.objectives import InapplicableError, Objective, Outputs, Risk
from oodbench.api.optimizer import Optimizer
from oodbench.api.penalized import Penalized
from oodbench.api.plugins import Algorithm, Dataset, Model, NewRows
from oodbench.api.run import Phase, Run
from oodbench.api.scoring import Metric, Predicted, Score
from oodbench.api.step import Inner, Step
from oodbench.api.tasks import Binary, Classification, Regression, Task
from oodbench.data.batch import Batch
from oodbench.data.fetch.download import Remote
from oodbench.data.fetch.sources import Source
from oodbench.data.inputs import Array, Inputs, send
from oodbench.data.rows import Rows
from oodbench.data.splits import Role, Split, domain_splits
from oodbench.hooks import hookimpl
from oodbench.metrics.groups import group_means, group_quantile, group_sizes
from oodbench.plugin.protocol import Protocol, Train
from oodbench.plugin.settings import (
    SMALL_IMAGES,
    HubName,
    NoEffect,
    OnlyWith,
    Regime,
    Search,
    Steps,
    Under,
)
from oodbench.store.records import Metrics
from oodbench.util.errors import UserError, one_line, respelling, suggest

__all__ = [
    "SMALL_IMAGES",
    "Algorithm",
    "Array",
    "Batch",
    "Binary",
    "Classification",
    "Dataset",
    "HubName",
    "InapplicableError",
    "Inner",
    "Inputs",
    "Metric",
    "Metrics",
    "Model",
    "Network",
    "NewRows",
    "NoEffect",
    "Objective",
    "OnlyWith",
    "Optimizer",
    "Outputs",
    "Penalized",
    "Phase",
    "Predicted",
    "Protocol",
    "Regime",
    "Regression",
    "Remote",
    "Risk",
    "Role",
    "Rows",
    "Run",
    "Score",
    "Search",
    "Source",
    "Split",
    "State",
    "Step",
    "Steps",
    "Task",
    "Train",
    "Under",
    "UserError",
    "domain_splits",
    "group_means",
    "group_quantile",
    "group_sizes",
    "hookimpl",
    "one_line",
    "respelling",
    "send",
    "suggest",
]
