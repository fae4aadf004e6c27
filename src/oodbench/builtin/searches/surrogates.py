"""SMAC's models, asked about many points of the unit cube at once.

Its facades make an object for each candidate, which costs far more than the model itself.
"""

import warnings
from typing import Literal, Self

import numpy as np
from ConfigSpace import ConfigurationSpace
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata
from smac.acquisition.function import EI
from smac.model.gaussian_process import GaussianProcess
from smac.model.gaussian_process.kernels import HammingKernel, MaternKernel, WhiteKernel
from smac.model.gaussian_process.priors import LogNormalPrior
from smac.model.random_forest import RandomForest
from threadpoolctl import ThreadpoolController

from oodbench.api.search import Choices, Space

NOISE = 0.1
"""The variance of a score that no setting explains, beside 1 for what they do."""
SCALE, RATE_SCALE = 1.0, 0.4
"""The likeliest distance, in ranges, over which a score changes: a learning rate matters most."""
SPREAD = 0.7
"""The standard deviation of the logarithm of that distance."""
PESSIMISM = 1.0
"""Trials gather where scores are good, so elsewhere expect this many standard deviations worse."""
REFIT = 1.5
"""The distances are fitted again when the results have grown by this factor."""

# The matrices are tiny, and idle threads would spin on the workers' cores.
_on_one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


class Surrogate:
    """Predicts the rank of a cost, so that neither its unit nor a diverged trial bends the fit."""

    def __init__(self, space: Space, seed: int, kind: Literal["gp", "forest"]) -> None:
        self._counts = np.array(
            [len(d.choices) if isinstance(d, Choices) else 0 for d in space.values()]
        )
        scales = np.array([RATE_SCALE if key.endswith(".lr") else SCALE for key in space])
        self._stretch = np.exp(-(SPREAD**2)) / scales  # the mode of SMAC's log-normal prior
        cube = ConfigurationSpace({str(axis): (0.0, 1.0) for axis in range(len(space))})
        self._model = _process(cube, self._counts > 0) if kind == "gp" else _forest(cube, seed)
        self._improvement = EI()
        self._refit_at = 0.0

    @_on_one_thread
    def fit(self, points: NDArray, costs: NDArray, results: int) -> None:
        """Learn from points [trials, settings], which are chosen among this many results."""
        inputs = self._inputs(points)
        targets = ndtri((rankdata(costs) - 0.5) / len(costs))[:, None] - PESSIMISM
        with warnings.catch_warnings(action="ignore"):
            if isinstance(self._model, GaussianProcess) and results < self._refit_at:
                self._model._train(inputs, targets, optimize_hyperparameters=False)
            else:
                self._model.train(inputs, targets)
                self._refit_at = REFIT * results
        self._improvement.update(self._model, eta=self._model.predict(inputs)[0].min())

    @_on_one_thread
    def promise(self, points: NDArray) -> NDArray:
        """Return each point's expected improvement on the best trial."""
        return self._improvement._compute(self._inputs(points))[:, 0]

    def _inputs(self, points: NDArray) -> NDArray:
        return np.where(self._counts, np.floor(points * self._counts), points * self._stretch)


class _Prior(LogNormalPrior):
    def __deepcopy__(self, memo: dict) -> Self:
        """scikit-learn copies the kernel at each step, and a random state copies slowly."""
        return self


def _process(cube: ConfigurationSpace, is_choice: NDArray) -> GaussianProcess:
    def shared(axes: NDArray) -> dict:
        return {
            "length_scale": np.full(axes.sum(), np.exp(-(SPREAD**2))),
            "length_scale_bounds": (0.02, 20),
            "operate_on": np.flatnonzero(axes),
            "prior": _Prior(SPREAD),
        }

    parts = [MaternKernel(nu=2.5, **shared(~is_choice))] if not is_choice.all() else []
    parts += [HammingKernel(**shared(is_choice))] if is_choice.any() else []
    signal = parts[0] * parts[1] if len(parts) == 2 else parts[0]
    noise = WhiteKernel(NOISE, noise_level_bounds="fixed")
    return GaussianProcess(cube, signal + noise, n_restarts=0, normalize_y=False)


def _forest(cube: ConfigurationSpace, seed: int) -> RandomForest:
    return RandomForest(
        cube,
        n_trees=10,
        ratio_features=1.0,
        min_samples_split=2,
        min_samples_leaf=1,
        max_leaf_nodes=None,  # the default preallocates a million nodes a tree
        n_jobs=1,
        seed=seed,
    )
