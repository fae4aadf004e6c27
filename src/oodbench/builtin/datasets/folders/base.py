"""What DomainBed's image sets and a user's own folders share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from oodbench.api import Rows, Split
from oodbench.api.images import DOMAINBED, Images, ImageSize, Transform
from oodbench.builtin.datasets.folders.reading import ImageDataset


class ClassFolders(ImageDataset):
    """Images in a folder for each class, under DomainBed's augmentation."""

    image_size: ImageSize = 224
    """Side of the square that the network sees."""
    augment: bool = True
    """Crop, flip, jitter the colour of and sometimes grey each training image."""
    augment_validation: bool = False
    """Score each `out` image under one fixed augmentation. DomainBed draws a new one each time."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Share of each domain in its `out` part, which is validation for a training domain."""

    def rows(
        self,
        root: Path,
        names: NDArray,
        classes: Sequence[str],
        targets: NDArray,
        env: NDArray,
        upright: bool,
        **columns: Any,
    ) -> Rows:
        transform = Transform(self.image_size, None, DOMAINBED if self.augment else None, upright)
        images, labels = Images(root, names, transform), np.array(classes, object)[targets]
        return Rows.of(images, targets, env, name=names, label=labels, **columns)

    def scored(self, rows: Rows, splits: Iterable[Split]) -> Iterator[Split]:
        """Yield the splits of `rows`, with the inputs that each is scored on."""
        assert isinstance(rows.inputs, Images)
        validation = rows.inputs.augmented() if self.augment_validation else rows.inputs
        for split in splits:
            inputs = validation if split.role == "val" else rows.inputs
            yield replace(split, rows=replace(split.rows, inputs=inputs))
