"""Whether a cell's method can run on its data and model, and would be more than ERM there."""

from collections.abc import Hashable
from pathlib import Path

from oodbench.api import InapplicableError, Network
from oodbench.engine.hardware import check_precision
from oodbench.engine.trainer.rehearsal import check_method
from oodbench.engine.workload import load_workload
from oodbench.spec import Cell, PluginSpec, TrialSpec
from oodbench.study.facts import Facts
from oodbench.util.errors import UserError


class MethodChecks:
    """The checks of the cells on one dataset. Cells that are alike to a method share one."""

    def __init__(self, raw: Path) -> None:
        self._raw = raw
        self._reasons: dict[Hashable, str | None] = {}
        self._net: dict[PluginSpec, Network] = {}  # the last model's

    def reason_to_leave_out(self, cell: Cell, seed: int, facts: Facts) -> str | None:
        """Return why the method does not apply, and raise `UserError` if it could not run."""
        spec = cell.trial(seed=seed, steps=facts.steps(cell))
        _check_settings(cell, spec, facts)
        key = (spec.plugins, spec.train.model_dump_json(), spec.unlabeled, facts.environments)
        if key not in self._reasons:
            self._reasons[key] = self._rehearse(cell, spec, facts)
        return self._reasons[key]

    def _rehearse(self, cell: Cell, spec: TrialSpec, facts: Facts) -> str | None:
        if spec.model not in self._net:
            self._net = {spec.model: spec.model.build().build(facts.task)}
        workload = load_workload(spec, self._raw).standing_in()
        try:
            spec.algorithm.build().check(facts.task)
            check_method(spec, workload, self._net[spec.model])
        except InapplicableError as error:
            return str(error)
        except UserError as error:
            raise UserError(f'"{cell.labels["algorithm"]}": {error}') from None
        except (Exception, SystemExit):
            pass  # a plugin's bug fails its own trials, with a traceback, and the others go on
        return None


def _check_settings(cell: Cell, spec: TrialSpec, facts: Facts) -> None:
    check_precision(spec.train.precision, spec.optimizer.load().needs_closure)
    if facts.validates:
        return
    if cell.searched:
        raise UserError(
            "a search needs validation rows, and this dataset has none. "
            'Hold some out of training, or set search.name = "none".'
        )
    if (lent := spec.algorithm.build().validation_share()) or spec.train.average == "swad":
        raise UserError(
            f'"{cell.labels["algorithm"] if lent else "swad"}" needs validation rows, and this '
            "dataset has none. "
            f"To hold some out of training, see: oodbench show {spec.dataset.name}"
        )
