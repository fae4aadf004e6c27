"""The hash of all that decides a stage. Trials whose stages have one key train it once."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from oodbench.api import Network, Objective, Risk, Rows, Task
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.stage import Recipe
from oodbench.engine.workload import Workload
from oodbench.spec import TrialSpec
from oodbench.util.hashing import digest


class StageKeys:
    def __init__(
        self,
        spec: TrialSpec,
        workload: Workload,
        data: Rows,
        hardware: Hardware,
        code: Mapping[str, Mapping[str, str]],
    ) -> None:
        """`data` is what the algorithm gets, and `code` the versions behind each kind of plugin."""
        self._spec, self._workload, self._data = spec, workload, data
        self._hardware, self._code = hardware, code

    def of(self, recipe: Recipe, start: Network | None, position: int) -> str:
        rows, train = recipe.rows, recipe.train
        # Only plain ERM from a new network is known to be the same whichever method asks for it.
        plain = _is_plain_risk(recipe.objective, self._workload.task)
        shared = plain and start is None and rows.inputs is self._data.inputs
        in_order = train.batch_size == "full" and (np.diff(rows.env) >= 0).all()
        drawn_by_env = train.balance and not in_order
        return digest(
            [self._context, position, train.model_dump(), repr(recipe.optimizer)],
            [recipe.rate, recipe.frozen],
            [rows.index, rows.targets, rows.env if drawn_by_env or not shared else None],
            None if shared else self._method,
            start and [v.cpu().numpy() for v in start.state_dict().values()],
        )

    @cached_property
    def _context(self) -> str:
        """All that decides every stage of this trial, whichever algorithm asks for it."""
        spec, data, hardware = self._spec, self._data, self._hardware
        return digest(
            [self._workload.fingerprint, data.inputs.origin(data.index), spec.seed],
            [spec.held_out, spec.unlabeled, spec.algorithm.build().validation_share()],
            [spec.dataset.entry, spec.model.entry, spec.optimizer.entry],
            [spec.train.augment, spec.train.train_sample, hardware.device.type, hardware.precision],
            [self._code.get(kind) for kind in ("dataset", "model", "optimizer")],
        )

    @cached_property
    def _method(self) -> str:
        """All else from which an algorithm may have made an objective, or columns for it."""
        spec, code = self._spec, self._code.get("algorithm")
        settings = spec.train.model_dump()
        return digest(spec.algorithm.entry, code, settings, spec.select_before_penalty)


def _is_plain_risk(objective: Objective, task: Task) -> bool:
    """Tell whether it is `Risk(task)` with nothing set on it since."""
    if type(objective) is not Risk or objective.task is not task:
        return False
    fresh = vars(Risk(task))
    return vars(objective).keys() == fresh.keys() and vars(objective) == fresh
