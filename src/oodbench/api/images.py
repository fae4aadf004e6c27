"""What a dataset of image files, or a model that reads them, needs."""

from oodbench.data.frozen import fixed_backbone, frozen_features
from oodbench.data.images import Images
from oodbench.data.images.augment import DOMAINBED, IMAGENET, Augment
from oodbench.data.images.pictures import (
    EXTENSIONS,
    ImageSize,
    Transform,
    decode,
    list_classes,
    subfolders,
)

__all__ = [
    "DOMAINBED",
    "EXTENSIONS",
    "IMAGENET",
    "Augment",
    "ImageSize",
    "Images",
    "Transform",
    "decode",
    "fixed_backbone",
    "frozen_features",
    "list_classes",
    "subfolders",
]
