"""The scale on which images of more than 8 bits, or of floats, become bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scale = tuple[float, float]
"""The values that become black and white."""

_STRAY_SHARE = 1e-3


class Extent(NamedTuple):
    """Where an image's values lie: all of them, and all but a few stray pixels."""

    least: float
    low: float
    high: float
    most: float

    @classmethod
    def of(cls, values: NDArray) -> "Extent":
        finite = values[np.isfinite(values)]
        shares = (0, _STRAY_SHARE, 1 - _STRAY_SHARE, 1)
        return cls(*np.quantile(finite if finite.size else [0], shares, method="nearest").tolist())


def common_scale(extents: Sequence[Extent] | NDArray) -> Scale:
    """Return a scale that keeps these images' contrast, and their brightness beside each other.

    Its ends are round, so that other samples of the same data mostly get the same scale.
    """
    table = np.asarray(extents, np.float64)
    (least, low), (high, most) = table[:, :2].min(0).tolist(), table[:, 2:].max(0).tolist()
    if bulk := high - low:  # a hot pixel, or a mark for "no data", must not flatten the rest
        least, most = max(least, low - bulk), min(most, high + bulk)
    if least == most:
        return min(0.0, least), _power_of_two(max(most, 1.0))
    # From 0 to a power of two, as for 12 or 16 bits, if that leaves the data 64 levels.
    if least >= 0 and most - least >= _power_of_two(most) / 4:
        return 0.0, _power_of_two(most)
    step = _power_of_two(most - least) / 8
    return (math.floor(least / step) - 1) * step, (math.ceil(most / step) + 1) * step


def to_bytes(values: NDArray, scale: Scale) -> NDArray:
    """Values beyond the scale become black or white, and NaN black."""
    low, high = scale
    levels = (values.astype(np.float64) - low) * (256 / (high - low))
    return np.nan_to_num(levels.clip(0, 255, out=levels), copy=False).astype(np.uint8)


def _power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))
