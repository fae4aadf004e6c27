"""SMAC's parts, set up to be quick and to propose the same in every process."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ConfigSpace import Categorical, Configuration, ConfigurationSpace, Float, Integer
from numpy.typing import NDArray
from smac import BlackBoxFacade, HyperparameterOptimizationFacade, MultiFidelityFacade, Scenario
from smac.acquisition.maximizer import LocalAndSortedRandomSearch, LocalSearch
from smac.main.config_selector import ConfigSelector
from smac.model.random_forest import RandomForest
from smac.runhistory import StatusType

from oodbench.api.search import Choices, Range, Space, Values

# Its warnings are about running out of new settings, which the searches handle.
logging.getLogger("smac").setLevel(logging.ERROR)


def build_facade(
    space: Space, seed: int, initial: int, surrogate: str, budgets: tuple[int, int] | None = None
) -> Any:
    """Return SMAC's facade: the multi-fidelity one if given the least and the most budget."""
    configs = ConfigurationSpace(seed=seed)
    configs.add([_hyperparameter(key, dimension) for key, dimension in space.items()])
    least, most = budgets or (None, None)
    # SMAC writes its scenario on start, and nothing afterwards when driven by ask and tell.
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        scenario = Scenario(
            configs,
            name="search",
            deterministic=True,
            n_trials=10**9,  # the driver owns the budget, and a study may grow
            min_budget=least,
            max_budget=most,
            seed=seed,
            output_directory=Path(folder),
        )
        maximizer = LocalAndSortedRandomSearch(configs, challengers=500, seed=seed)
        maximizer._local_search = _OrderedLocalSearch(
            configs, max_steps=5, n_steps_plateau_walk=2, seed=seed
        )
        return (MultiFidelityFacade if budgets else HyperparameterOptimizationFacade)(
            scenario,
            model=BlackBoxFacade.get_model(scenario) if surrogate == "gp" else _forest(scenario),
            acquisition_maximizer=maximizer,
            initial_design=HyperparameterOptimizationFacade.get_initial_design(
                scenario, n_configs=initial, max_ratio=1
            ),
            # Under Hyperband the model learns from the longest budget that has this many results.
            config_selector=_Selector(scenario, min_trials=len(space) + 1 if budgets else 1),
            overwrite=True,
            logging_level=False,
        )


def add_result(facade: Any, config: Configuration, cost: float | None, **key: Any) -> None:
    """Tell the history alone, which skips the intensifier's quadratic search for an incumbent."""
    facade.runhistory.add(
        config,
        cost=1.0 if cost is None else cost,  # infinity breaks the model, and 1e9 flattens it
        status=StatusType.CRASHED if cost is None else StatusType.SUCCESS,
        force_update=True,
        **key,
    )


def encode(facade: Any, space: Space, values: Values) -> Configuration:
    encoded = {key: _encode(values[key], dimension) for key, dimension in space.items()}
    return Configuration(facade.scenario.configspace, encoded, origin="told")


def decode(space: Space, config: Configuration) -> Values:
    return {key: _decode(config[key], dimension) for key, dimension in space.items()}


def _forest(scenario: Scenario) -> RandomForest:
    return RandomForest(
        scenario.configspace,
        log_y=True,
        n_trees=10,
        ratio_features=1.0,
        min_samples_split=2,
        min_samples_leaf=1,
        max_leaf_nodes=None,  # the default preallocates a million nodes a tree
        n_jobs=1,
        seed=scenario.seed,
    )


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
        ends = (int(dimension.low) // dimension.unit, int(dimension.high) // dimension.unit)
        return Integer(key, ends, log=dimension.log)
    return Float(key, (0, 1))  # ConfigSpace would round a bound such as 1e-16 to 0


def _encode(value: Any, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices):
        return dimension.choices.index(value)
    return int(value) // dimension.unit if dimension.integer else dimension.quantile(value)


def _decode(value: Any, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices):
        return dimension.choices[int(value)]
    return int(value) * dimension.unit if dimension.integer else float(dimension.at(float(value)))
