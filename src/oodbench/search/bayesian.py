"""SMAC's random-forest search, driven by ask and tell."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ConfigSpace import Categorical, Configuration, ConfigurationSpace, Float, Integer
from numpy.typing import NDArray
from smac import HyperparameterOptimizationFacade, Scenario
from smac.acquisition.maximizer import LocalAndSortedRandomSearch, LocalSearch
from smac.main.config_selector import ConfigSelector
from smac.main.exceptions import ConfigurationSpaceExhaustedException
from smac.model.random_forest import RandomForest
from smac.runhistory import StatusType

from oodbench.search.sampling import RandomSearch
from oodbench.search.space import Choices, Range, Space

# Its warnings are about running out of new settings, which `RandomSearch.ask` handles.
logging.getLogger("smac").setLevel(logging.ERROR)


class SmacSearch(RandomSearch):
    """The same asks and tells, in the same order, give the same proposals."""

    def __init__(self, space: Space, seed: int, initial: int) -> None:
        super().__init__(space, seed)
        self._space = ConfigurationSpace(seed=seed)
        self._space.add([_hyperparameter(key, dimension) for key, dimension in space.items()])
        # SMAC writes its scenario on start, and nothing afterwards when driven like this.
        with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            scenario = Scenario(
                self._space,
                name="search",
                deterministic=True,
                n_trials=10**9,  # the driver owns the budget, and a study may grow
                seed=seed,
                output_directory=Path(folder),
            )
            selector = _Selector(scenario)
            maximizer = LocalAndSortedRandomSearch(self._space, challengers=500, seed=seed)
            maximizer._local_search = _OrderedLocalSearch(
                self._space, max_steps=5, n_steps_plateau_walk=2, seed=seed
            )
            facade = HyperparameterOptimizationFacade(
                scenario,
                model=RandomForest(
                    self._space,
                    log_y=True,
                    n_trees=10,
                    ratio_features=1.0,
                    min_samples_split=2,
                    min_samples_leaf=1,
                    max_leaf_nodes=None,  # the default preallocates a million nodes a tree
                    n_jobs=1,
                    seed=seed,
                ),
                acquisition_maximizer=maximizer,
                initial_design=HyperparameterOptimizationFacade.get_initial_design(
                    scenario, n_configs=initial, max_ratio=1
                ),
                config_selector=selector,
                overwrite=True,
                logging_level=False,
            )
        # Every trial is a new setting under one seed, so there is nothing to intensify. Asking
        # the selector and telling the history skips the intensifier's quadratic bookkeeping.
        self._proposals = iter(selector)
        self._history = facade.runhistory

    def tell(self, values: dict[str, Any], cost: float | None) -> None:
        encoded = {key: _encode(values[key], dimension) for key, dimension in self.space.items()}
        self._history.add(
            Configuration(self._space, encoded, origin="told"),
            # An infinite cost breaks the forest, and a huge one flattens the real ones.
            cost=1.0 if cost is None else cost,
            status=StatusType.CRASHED if cost is None else StatusType.SUCCESS,
            seed=0,
            force_update=True,
        )

    def _propose(self) -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                config = next(self._proposals)
        except (ConfigurationSpaceExhaustedException, StopIteration):
            return self._draw()
        return {key: _decode(config[key], dimension) for key, dimension in self.space.items()}


class _Selector(ConfigSelector):
    def __iter__(self) -> Iterator[Configuration]:
        """Refit less often as fits grow dearer and single results matter less."""
        for count, config in enumerate(super().__iter__()):
            self._retrain_after = min(max(2, count // 8), 16)
            yield config

    def _get_x_best(self, X: NDArray) -> tuple[NDArray, float]:  # noqa: N803
        """Predict all told trials in one call, where SMAC makes one for each."""
        costs = self._model.predict_marginalized(X)[0][:, 0]
        best = int(np.argmin(costs))
        return X[best], costs[best]


class _OrderedLocalSearch(LocalSearch):
    def _get_init_points_from_previous_configs(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Sort the starting points. SMAC takes them from a set, whose order varies by process."""
        points = super()._get_init_points_from_previous_configs(*args, **kwargs)
        return sorted(points, key=lambda point: point.get_array().tolist())


def _hyperparameter(key: str, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices):
        return Categorical(key, range(len(dimension.choices)))  # a choice may be a list or a table
    if dimension.integer:
        return Integer(key, (int(dimension.low), int(dimension.high)), log=dimension.log)
    return Float(key, (0, 1))  # ConfigSpace would round a bound such as 1e-16 to 0


def _encode(value: Any, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices):
        return dimension.choices.index(value)
    return value if dimension.integer else dimension.quantile(value)


def _decode(value: Any, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices):
        return dimension.choices[int(value)]
    return int(value) if dimension.integer else float(dimension.at(float(value)))
