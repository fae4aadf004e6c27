"""The names of `oodbench.api`, which loads this module, and with it torch, on first use."""

from oodbench.api.network import Network, State
from oodbench.api.objectives import Objective, Outputs, Risk
from oodbench.api.penalized import Penalized
from oodbench.api.plugins import Algorithm, Dataset, Model, Optimizer, Phase, Run
from oodbench.api.tasks import Binary, Classification, Regression, Score, Task
from oodbench.data.batch import Batch
from oodbench.data.fetch.download import Remote
from oodbench.data.fetch.sources import Source
from oodbench.data.inputs import Array, Inputs
from oodbench.data.rows import Rows
from oodbench.data.splits import Split, domain_splits
from oodbench.hooks import hookimpl
from oodbench.metrics.groups import group_quantile
from oodbench.plugin.protocol import Protocol, Train
from oodbench.plugin.settings import HubName, NoEffect, OnlyWith, Search, Steps
from oodbench.util.errors import UserError

__all__ = [
    "Algorithm",
    "Array",
    "Batch",
    "Binary",
    "Classification",
    "Dataset",
    "HubName",
    "Inputs",
    "Model",
    "Network",
    "NoEffect",
    "Objective",
    "OnlyWith",
    "Optimizer",
    "Outputs",
    "Penalized",
    "Phase",
    "Protocol",
    "Regression",
    "Remote",
    "Risk",
    "Rows",
    "Run",
    "Score",
    "Search",
    "Source",
    "Split",
    "State",
    "Steps",
    "Task",
    "Train",
    "UserError",
    "domain_splits",
    "group_quantile",
    "hookimpl",
]
